// The backward on key lists in one kernel. Each iteration takes 64 of a work tile's keys:
//
//   the score warpgroup      P = exp(Q K^T - lse), dS = scale P (dO V^T - delta), and a few channels of dQ += dS K
//   the query warpgroup      delta, and the other channels of dQ
//   the scatter warpgroup    dK = dS^T Q + P^T dO, which it adds to the keys' totals with atomics
//
// The L2 cache's atomics set the pace, so they must never pause. The scatter warpgroup takes P and dS into registers,
// and works on them while the other two go on to the next keys. Q, dO and one tile of K fill shared memory, so those
// two gather K themselves, as soon as dQ has read it.
#include "backward_common.cuh"

constexpr int SCORE_SLABS = (KEY_SLABS + 2) / 3;  // of dQ, in the score warpgroup
static_assert(KEY_SLABS >= 2);

struct Shared {
  Box q[KEY_SLABS], d_out[VALUE_SLABS], k[KEY_SLABS], weights, d_scores;
  float delta[64];            // times the scale
  Pipeline<1> scores;         // P and dS, for each iteration
  MBarriers<1> queries_free;  // Q and dO, for each work tile that has keys
};
constexpr int KEYS_LANDED = OWN_BARRIERS;

enum Role { SCORES, QUERIES };

template <Role ROLE>
struct QueryWarpgroup {
  static constexpr int FIRST_SLAB = ROLE == SCORES ? 0 : SCORE_SLABS;
  static constexpr int SLABS = ROLE == SCORES ? SCORE_SLABS : KEY_SLABS - FIRST_SLAB;
  const Arguments& args;
  Shared& shared;
  int iter = 0, number = 0;
  float lse[2];  // in base 2
  Accumulator<64 * SLABS> d_q;

  DEVICE void gather_keys(const WorkTile& work, int row) {
    gather_rows<QK_SIZE, FIRST_SLAB, SLABS>(shared.k, args.keys.source(row, work.key_head).key);
  }

  DEVICE float find_delta(const WorkTile& work, int row) const {
    const Vector* out = reinterpret_cast<const Vector*>(args.head_row(args.out, work, row));
    const Vector* d_out = reinterpret_cast<const Vector*>(args.head_row(args.d_out, work, row));
    float sum = 0;
    UNROLL for (int first = 0; first < V_SIZE / 8; first += 4) {
      const int vector = first + lane() % 4;
      if (!out || (first + 4 > V_SIZE / 8 && vector >= V_SIZE / 8)) continue;
      const auto a = unpacked(out[vector]), b = unpacked(d_out[vector]);
      UNROLL for (int pair = 0; pair < 4; ++pair)
        add_dot(sum, a[pair], b[pair]);
    }
    return args.finish_delta(work, row, sum);
  }

  DEVICE void begin_work_tile(const WorkTile& work) {
    const char* own = args.head_row(ROLE == SCORES ? args.q : args.d_out, work, gathered_row());
    if (ROLE == SCORES) prefetch_row<2 * QK_SIZE>(own);
    if (work.count > 0) gather_keys(work, args.key_row(work, gathered_row()));
    UNROLL for (int lower = 0; lower < 2; ++lower) {
      const int row = own_row(lower);
      if (ROLE == SCORES)
        lse[lower] = args.lse_of(work, row);
      else
        shared.delta[row] = find_delta(work, row);
    }
    if (work.count <= 0) return;
    if (number++ > 0) shared.queries_free.wait(number - 2);
    if (ROLE == SCORES)
      gather_rows<QK_SIZE, 0, KEY_SLABS>(shared.q, own);
    else
      gather_rows<V_SIZE, 0, VALUE_SLABS>(shared.d_out, own);
  }

  DEVICE void find_weights(int keys) {
    Accumulator<64> s;
    gemm<QK_WIDTH, FORMAT>(s, OVERWRITE, k_major(shared.q), k_major(shared.k));
    gemm_wait<0>(s);
    const auto weights = args.weights(s, lse, keys);
    shared.scores.producer_acquire(iter);
    store(&shared.weights, weights);
    sync_warp();
  }

  DEVICE void find_score_gradients() {
    Accumulator<64> d_weights;
    gemm<V_WIDTH, FORMAT>(d_weights, OVERWRITE, k_major(shared.d_out), k_major(shared.k));
    gemm_wait<0>(d_weights);
    UNROLL for (int k_step = 0; k_step < 4; ++k_step) {
      Fragments<FORMAT, 16> weights;
      ldmatrix<false>(weights.x, matrix_row<false>(&shared.weights, k_step));
      const auto d_scores = fragments<FORMAT, 16>([&](int pair) {
        return args.score_gradients(weights[pair], d_weights[4 * k_step + pair], shared.delta[own_row(pair % 2)]);
      });
      store(&shared.d_scores, d_scores, 16 * k_step);
    }
    fence_async_proxy();
    shared.scores.producer_commit(iter);
  }

  DEVICE void add_query_gradients() {
    constexpr int N = SLABS > 4 ? 192 : 64 * SLABS;  // one instruction takes at most 256 columns
    const auto keys = mn_major(shared.k + FIRST_SLAB);
    shared.scores.full.wait(iter);
    d_q.pin_all();
    wgmma_fence();
    UNROLL for (int k_step = 0; k_step < 4; ++k_step) {
      const u32 a = k_major(&shared.d_scores).descriptor(k_step);
      wgmma<FORMAT, N, false, true>(d_q.x, a, keys.descriptor(k_step), true);
      if constexpr (SLABS > 4)
        wgmma<FORMAT, 64 * SLABS - N, false, true>(d_q.x + N / 2, a, keys.next_box(N / 64).descriptor(k_step), true);
    }
    wgmma_commit();
    gemm_wait<0>(d_q);
    sync_warpgroup();  // every warp has read these slabs of K
  }

  DEVICE void run_work_tile(const WorkTile& work) {
    begin_work_tile(work);
    d_q = {};
    for (int first = 0; first < work.count; first += 64, ++iter) {
      const int next_row = args.key_row(work, first + 64 + gathered_row());
      cp_async_wait();
      fence_async_proxy();
      named_barrier_sync(KEYS_LANDED, 2 * WARPGROUP);
      if (ROLE == SCORES) {
        find_weights(work.count - first);
        find_score_gradients();
      }
      add_query_gradients();
      if (first + 64 < work.count) gather_keys(work, next_row);
      sync_warp();
    }
    args.store_query_gradients(work, 64 * FIRST_SLAB, d_q);
  }
  DEVICE void run() {
    args.each_work_tile([&](const WorkTile& work, int) { run_work_tile(work); });
  }
};

struct ScatterWarpgroup {
  const Arguments& args;
  Shared& shared;
  int iter = 0;
  Fragments<FORMAT, 64> weights, d_scores;  // transposed

  DEVICE void issue(Accumulator<64>& d_k, int slab) {
    wgmma_fence();
    UNROLL for (int i = 0; i < (slab < VALUE_SLABS ? 8 : 4); ++i) {
      const u32 b = mn_major(i < 4 ? shared.q + slab : shared.d_out + slab).descriptor(i % 4);
      wgmma<FORMAT, 64, true>(d_k.x, (i < 4 ? d_scores : weights).x + i % 4 * 4, b, i > 0);
    }
    wgmma_commit();
  }

  DEVICE void run_work_tile(const WorkTile& work) {
    int next_row = args.key_row(work, gathered_row());
    for (int first = 0; first < work.count; first += 64, ++iter) {
      const Targets targets(args, work.key_head, next_row);
      next_row = args.key_row(work, first + 64 + gathered_row());
      shared.scores.full.wait(iter);
      weights = load<true, FORMAT>(shared.weights);
      d_scores = load<true, FORMAT>(shared.d_scores);
      weights.pin_all();
      d_scores.pin_all();
      Accumulator<64> d_k;
      issue(d_k, 0);
      shared.scores.consumer_release(iter);
      UNROLL for (int slab = 0; slab < KEY_SLABS; ++slab) {
        gemm_wait<0>(d_k, weights, d_scores);
        targets.add(Lines(d_k.x), 2 * slab);
        const Lines right(d_k.x + 16);
        if (slab + 1 < KEY_SLABS)
          issue(d_k, slab + 1);
        else if (first + 64 >= work.count && lane() == 0)
          shared.queries_free.arrive(0);
        if (2 * slab + 1 < LINES) targets.add(right, 2 * slab + 1);
      }
      sync_warp();
    }
  }
  DEVICE void run() {
    args.each_work_tile([&](const WorkTile& work, int) { run_work_tile(work); });
  }
};

KERNEL(seqmix_sparse_attention_hopper_backward, 3 * WARPGROUP, Shared, Arguments) {
  Shared& shared = shared_memory<Shared>();
  if (thread_index() == 0) {
    shared.scores.full.init(4);
    shared.scores.empty.init(4);
    shared.queries_free.init(4);
  }
  sync_after_init(3 * WARPGROUP);
  // Each needs 32 registers beside those of its GEMMs.
  constexpr int PER_SCORES = 160, PER_QUERIES = 224, PER_SCATTER = 120;
  const int role = warpgroup();
  if (role == 0) {
    setmaxnreg_dec<PER_SCORES>();
    QueryWarpgroup<SCORES>{args, shared}.run();
  } else if (role == 1) {
    setmaxnreg_inc<PER_QUERIES>();
    QueryWarpgroup<QUERIES>{args, shared}.run();
  } else {
    setmaxnreg_dec<PER_SCATTER>();
    ScatterWarpgroup{args, shared}.run();
  }
}
