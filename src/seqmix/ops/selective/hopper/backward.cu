// The selective scan's backward pass. With a = exp(dt A) and u = dt x, for each token from the last:
//
//   dh += dy C      dC = sum_channels h dy      dB = sum_channels dh u      du = sum_rows dh B
//   dh  = a dh      w = dh h_before             dA += w dt                  ddt = sum_rows w A + du x
//
// From a chunk's checkpoint, a first sweep finds the state that enters each tile, and keeps it in shared memory. A
// tile's states and decays are then found again, and stay in registers while the gradient passes back through the tile.
#include "scan.cuh"

// See kernels.py.
struct Arguments {
  FIELDS_OF_Arguments;
};

constexpr int TILES = CHUNK / TILE, TILE_FLOATS = TILE * 2 * ROWS;

// A tile's dB and dC, in the layout of the projections. Two lanes of each warp have a part of each.
struct ChannelSums {
  static constexpr int PARTS = THREADS / 16;
  alignas(16) float parts[PARTS][TILE_FLOATS + 16];

  // Lanes trade half of their rows in each round, so the second has half as many shuffles as the first.
  DEVICE void put(int token, int which, Rows x) {
    const bool high = lane() & 16, odd = lane() & 8;
    const auto traded = [](bool takes_second, float first, float second, int lanes) {
      return (takes_second ? second : first) + shuffle_xor(takes_second ? first : second, lanes);
    };
    const float sum = traded(odd, traded(high, x[0], x[2], 16), traded(high, x[1], x[3], 16), 8);
    parts[thread_index() / 32 * 2 + lane() % 2][(2 * token + which) * ROWS + 4 * patch_quad() + lane() / 8] = sum;
  }
  DEVICE void flush(float* totals, bool is_own_copy) const {
    if (4 * thread_index() >= TILE_FLOATS) return;
    Quad sum = reinterpret_cast<const Quad*>(parts[0])[thread_index()];
    UNROLL for (int part = 1; part < PARTS; ++part) {
      const Quad x = reinterpret_cast<const Quad*>(parts[part])[thread_index()];
      sum = {sum.a + x.a, sum.b + x.b, sum.c + x.c, sum.d + x.d};
    }
    Quad* to = reinterpret_cast<Quad*>(totals) + thread_index();
    if (is_own_copy) *to = sum;
    atomic_add(to, sum, !is_own_copy);
  }
};

struct Shared {
  Staged tile;
  ToPatches<float> d_y;
  RowSums y, d_u, d_dt;
  ChannelSums d_projections;
  Rows entering[TILES - 1][2][THREADS];
};

// `carry` is the state's gradient after the tile, and then before it.
DEVICE void through_tile(Shared& shared, Patch h, const Patch& rates, u32 restarts, Patch& carry, Patch& d_A) {
  Patch before[TILE], decays[TILE];
  Token next = shared.tile[0];
  auto next_d_y = shared.d_y.in_patch(0);
  UNROLL for (int token = 0; token < TILE; ++token) {
    const Token own = next;
    const auto d_y = next_d_y;
    if (token + 1 < TILE) {
      next = shared.tile[token + 1];
      next_d_y = shared.d_y.in_patch(token + 1);
    }
    before[token] = h;
    decays[token] = own.decays(rates);
    h = own.advance(h, decays[token], restarts >> token & 1);
    UNROLL for (int c = 0; GATED && c < 2; ++c)
      shared.y.in_patch(token, c) = own.read_out(h[c]);
    Rows d_C;
    UNROLL for (int n = 0; n < 4; ++n)
      d_C[n] = fmaf(h[1][n], d_y.of[1], h[0][n] * d_y.of[0]);
    shared.d_projections.put(token, 1, d_C);
  }
  UNROLL for (int token = TILE - 1; token >= 0; --token) {
    const Token own = next;
    const auto d_y = next_d_y;
    if (token > 0) {
      next = shared.tile[token - 1];
      next_d_y = shared.d_y.in_patch(token - 1);
    }
    const bool is_restart = RESTARTS && restarts >> token & 1;
    Rows d_B = {};
    float d_u[2] = {}, d_dt[2] = {};
    each_element([&](int c, int n) {
      const float d_h = fmaf(d_y.of[c], own.C[n], carry[c][n]);
      d_B[n] = fmaf(d_h, own.dt_x(c), d_B[n]);
      d_u[c] = fmaf(d_h, own.B[n], d_u[c]);
      carry[c][n] = is_restart ? 0 : d_h * decays[token][c][n];
      const float w = is_restart ? 0 : carry[c][n] * before[token][c][n];
      d_A[c][n] = fmaf(w, own.dt(c), d_A[c][n]);
      d_dt[c] = fmaf(w, rates[c][n], d_dt[c]);
    });
    UNROLL for (int c = 0; c < 2; ++c) {
      shared.d_u.in_patch(token, c) = d_u[c];
      shared.d_dt.in_patch(token, c) = d_dt[c];
    }
    shared.d_projections.put(token, 0, d_B);
  }
}

// Stores a sum over the segment's tokens for this thread's channel, of which each half has a part.
DEVICE void store_share(const Work& work, float* shares, i64 row, float x) {
  x += shuffle_xor(x, 1);
  if (shares && run_half() == 0 && work.has(run_channel()))
    shares[row * work.scan.groups * work.scan.width + work.channel(run_channel())] = x;
}

KERNEL(seqmix_selective_scan_hopper_backward, THREADS, Shared, Arguments) {
  Shared& shared = shared_memory<Shared>();
  const Scan& scan = args.scan;
  const Work work(scan);
  const int last_token = work.first < work.end ? work.end - 1 : -CHUNK;
  Loaded next;
  RunOfZ next_z;
  RunOfOut next_d_out;
  const auto load_gradient = [&](int tile_start) {
    if constexpr (GATED) next_z.load(scan.z, work.run(tile_start));
    next_d_out.load(args.d_out, work.run(tile_start));
  };
  next.load(work, last_token / CHUNK * CHUNK);
  load_gradient(last_token / TILE * TILE);
  const Patch rates = work.rates();
  const float bias = work.of_run(scan.dt_bias), skip = work.of_run(scan.D);
  Patch carry = work.carried<true>(work.load(args.d_final, work.sequence)), d_A = {};
  float d_skip = 0, d_bias = 0;

  for (int first = last_token / CHUNK * CHUNK; first >= work.first; first -= CHUNK) {
    const int last_tile = min(last_token - first, CHUNK - 1) / TILE;
    const u64 restarts = work.restarts(first);
    Patch h = {};
    if (const Patch* checkpoint = work.checkpoint(first)) h = *checkpoint;
    if (const Patch* earlier = work.checkpoint(first - CHUNK); earlier && first > work.first) prefetch_l2(earlier);

    NO_UNROLL for (int tile = 0; tile < last_tile; ++tile) {
      const int token = first + tile * TILE;
      UNROLL for (int i = 0; i < RUN; ++i)
        shared.tile.put(next, i, bias, work.run(token).count);
      next.load(work, token + TILE);
      sync_block();
      UNROLL for (int c = 0; c < 2; ++c)
        shared.entering[tile][c][thread_index()] = h[c];
      UNROLL for (int i = 0; i < TILE; ++i) {
        const Token own = shared.tile[i];
        h = own.advance(h, own.decays(rates), restarts >> (tile * TILE + i) & 1);
      }
      sync_block();
    }

    NO_UNROLL for (int tile = last_tile; tile >= 0; --tile) {
      const int token = first + tile * TILE;
      const RunPlace place = work.run(token);
      float x[RUN], slope[RUN], d_z[RUN];
      UNROLL for (int i = 0; i < RUN; ++i) {
        slope[i] = shared.tile.put(next, i, bias, place.count).slope;
        float d_y = next_d_out[i];
        if constexpr (GATED) {
          const float z = next_z[i], opening = sigmoid(z);
          d_z[i] = d_y * opening * fmaf(z, 1 - opening, 1);
          d_y *= z * opening;
        }
        shared.d_y.in_run(i) = d_y;
        x[i] = next.x[i];
      }
      next.load(work, tile > 0 ? token - TILE : token - CHUNK);
      load_gradient(token - TILE);
      RunOfX::prefetch(scan.x, work.run(token - CHUNK));
      RunOfDt::prefetch(scan.dt, work.run(token - CHUNK));
      sync_block();

      through_tile(shared, h, rates, restarts >> tile * TILE, carry, d_A);
      sync_block();

      UNROLL for (int c = 0; c < 2; ++c)
        h[c] = shared.entering[max(tile - 1, 0)][c][thread_index()];
      float d_x[RUN], d_dt[RUN];
      UNROLL for (int i = 0; i < RUN; ++i) {
        const float d_u = shared.d_u.in_run(i), d_y = shared.d_y.in_run(i);
        d_x[i] = fmaf(d_u, shared.tile.inputs.in_run(i).dt, skip * d_y);
        d_dt[i] = fmaf(shared.d_dt.in_run(i), 1 / LOG2_E, d_u * x[i]) * slope[i];
        if constexpr (GATED) d_z[i] *= fmaf(skip, x[i], shared.y.in_run(i));
        d_skip = fmaf(d_y, x[i], d_skip);
        if (i < place.count) d_bias += d_dt[i];
      }
      const auto like_d_x = [&](void* data) {
        return Strided{data, args.d_x.batch_stride, args.d_x.token_stride, args.d_x.channel_stride};
      };
      Run<X_FORMAT, RESULT_IN_RUNS>::store(args.d_x, place, d_x);
      Run<DT_FORMAT, RESULT_IN_RUNS>::store(like_d_x(args.d_dt), place, d_dt);
      if constexpr (GATED) Run<Z_FORMAT, RESULT_IN_RUNS>::store(like_d_x(args.d_z), place, d_z);
      shared.d_projections.flush(args.totals + work.block * args.copy_size + work.projection_offset(token),
                                 args.copy_size != 0);
    }
  }

  work.store(args.d_initial, work.first == 0 ? work.sequence : -1, carry);
  const i64 channels = scan.groups * scan.width, rows = scan.size + 1;
  work.store({{args.shares, FP32}, rows * channels, 1, channels}, work.number, d_A);
  store_share(work, args.shares, work.number * rows + scan.size, d_skip);
  store_share(work, args.bias_shares, work.number, d_bias);
}
