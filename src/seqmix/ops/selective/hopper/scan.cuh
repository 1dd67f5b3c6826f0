// What the selective scan's two passes share. A CTA carries the state [CHANNELS, ROWS] through one segment, a tile of
// tokens at a time, and its threads work in two arrangements:
//
//   by runs (runs.cuh)   to load a tile, find dt, gate and store
//   by patches           for the recurrence, in which a thread holds 2 channels by 4 rows of the state
//
// Shared memory turns one into the other, and on the way back it also sums over a channel's rows.
//
// Multiply-adds are written as such. The compiler would fuse other ones in each variant, and `deterministic` promises
// the same bits in a dense batch and a packed one, which may take different variants.
#pragma once
#include "runs.cuh"

constexpr int THREADS = 2 * CHANNELS;
constexpr int KEPT_CHANNELS = 32;  // of a block of checkpoints or transitions, which is [ROWS / 4, channels, 4]
static_assert(ROWS == 16 && CHANNELS == 64 && CHUNK == 64);

// See segments.py. `first` and `end` count from the sequence's `start`.
struct Segment {
  int sequence, batch, start, length, first, end, first_chunk, first_slot, own_slot;
};
// A caller's [slots, channels, N].
struct States {
  FIELDS_OF_States;
};
struct Scan {
  FIELDS_OF_Scan;
};

// Lanes that differ in bit 0 read the same B and C, and those that differ in bit 1 the same dt and x. Either halves the
// time that shared memory takes for a vector.
DEVICE int patch_pair() { return thread_index() / 8 * 2 + thread_index() % 2; }  // of channels
DEVICE int patch_quad() { return thread_index() / 2 % 4; }                       // of rows

struct alignas(16) Rows {
  float x[4];
  DEVICE float& operator[](int n) { return x[n]; }
  DEVICE float operator[](int n) const { return x[n]; }
};
struct Patch {
  Rows channels[2];
  DEVICE Rows& operator[](int c) { return channels[c]; }
  DEVICE const Rows& operator[](int c) const { return channels[c]; }
};
template <class Visit>
DEVICE void each_element(Visit visit) {
  UNROLL for (int c = 0; c < 2; ++c) {
    UNROLL for (int n = 0; n < 4; ++n)
      visit(c, n);
  }
}

// ---- In shared memory. The padding keeps the two halves of a tile in different banks.

// A value for each token and channel of a tile, on its way from runs to patches.
template <class Value>
struct ToPatches {
  struct alignas(2 * sizeof(Value)) Two {
    Value of[2];
  } pairs[RUN][2][CHANNELS / 2 + 32 / sizeof(Value)];

  DEVICE Value& in_run(int i) { return pairs[i][run_half()][run_channel() / 2].of[run_channel() % 2]; }
  DEVICE Two in_patch(int token) const { return pairs[token % RUN][token / RUN][patch_pair()]; }
};
// A sum over each channel's rows, on its way from patches to runs.
struct RowSums {
  Rows parts[RUN][2][2][CHANNELS / 2 + 2];

  DEVICE float& in_patch(int token, int c) { return parts[token % RUN][token / RUN][c][patch_pair()][patch_quad()]; }
  DEVICE float in_run(int i) const {
    const Rows x = parts[i][run_half()][run_channel() % 2][run_channel() / 2];
    return (x[0] + x[1]) + (x[2] + x[3]);
  }
};
struct Input {
  float dt, dt_x;
};
// A tile's B and C. Each thread brings a share.
struct Projections {
  struct alignas(TILE) Share {
    float x[TILE * 2 * ROWS / THREADS];
  };
  union {
    Share shares[THREADS];
    Rows quads[TILE][2][ROWS / 4];
  };
};

// ---- A CTA's share. Tokens count from the sequence's start.

struct Work : Segment {
  const Scan& scan;
  int number;        // of the segment
  int group, block;  // among the group's

  DEVICE explicit Work(const Scan& scan) : scan(scan) {
    const int of_group = (scan.width + CHANNELS - 1) / CHANNELS;
    block = block_index() % of_group;
    group = block_index() / of_group % scan.groups;
    number = block_index() / of_group / scan.groups;
    static_cast<Segment&>(*this) = scan.segments[number];
  }
  // These take a channel's number within the CTA.
  DEVICE bool has(int own) const { return block * CHANNELS + own < scan.width; }
  DEVICE int channel(int own) const { return group * scan.width + block * CHANNELS + own; }

  DEVICE RunPlace run(int tile_start) const {
    const int token = tile_start + run_half() * RUN;
    return {batch, start + token, channel(run_channel()), has(run_channel()) && tile_start >= first ? end - token : 0};
  }
  DEVICE float of_run(const Numbers& x) const { return x.data && has(run_channel()) ? x[channel(run_channel())] : 0; }

  // In `projections`, and in their gradient.
  DEVICE i64 projection_offset(int token) const {
    return ((i64(first_chunk + u32(token) / CHUNK) * scan.groups + group) * CHUNK + u32(token) % CHUNK) * 2 * ROWS;
  }
  DEVICE Projections::Share projections(int tile_start) const {
    if (tile_start < first || tile_start >= end) return {};
    return reinterpret_cast<const Projections::Share*>(scan.projections +
                                                       projection_offset(tile_start))[thread_index()];
  }
  // A bit for each token of a chunk, which is set where `seq_idx` changes.
  DEVICE u64 restarts(int chunk_start) const {
    u64 bits = 0;
    UNROLL for (int i = 0; RESTARTS && i < CHUNK; i += 32) {
      const int token = chunk_start + i + lane();
      const i64 at = i64(batch) * scan.total + token;
      bits |= u64(ballot(token > 0 && token < end && scan.seq_idx[at] != scan.seq_idx[at - 1])) << i;
    }
    return bits;
  }

  // Visits the elements of this thread's patch that exist, with their index in a caller's states.
  template <class Visit>
  DEVICE void each_of(const States& states, int slot, Visit visit) const {
    if (!states.numbers.data || slot < 0) return;
    each_element([&](int c, int n) {
      const int own = 2 * patch_pair() + c, row = 4 * patch_quad() + n;
      if (has(own) && row < scan.size)
        visit(c, n, slot * states.slot_stride + channel(own) * states.channel_stride + row * states.row_stride);
    });
  }
  DEVICE Patch load(const States& states, int slot) const {
    Patch patch = {};
    each_of(states, slot, [&](int c, int n, i64 at) { patch[c][n] = states.numbers[at]; });
    return patch;
  }
  DEVICE void store(const States& states, int slot, const Patch& patch) const {
    each_of(states, slot, [&](int c, int n, i64 at) {
      const float x = patch[c][n];
      if (states.numbers.format == FP32)
        static_cast<float*>(states.numbers.data)[at] = x;
      else
        static_cast<unsigned short*>(states.numbers.data)[at] =
            states.numbers.format == FP16 ? pack<FP16>(x, x) : pack<BF16>(x, x);
    });
  }
  // A in base 2. It is finite, so that a dt of zero gives a decay of one.
  DEVICE Patch rates() const {
    Patch x = load({scan.A, 0, scan.size, 1}, 0);
    each_element([&](int c, int n) { x[c][n] = max_or_nan(x[c][n] * LOG2_E, -3e38f); });
    return x;
  }

  // This thread's patch in one of the kernels' own arrays [entries, blocks, parts, state], or null if it has none.
  template <class Element>
  DEVICE Patch* kept(Element* states, i64 entry, int parts = 1, int part = 0) const {
    const int own = block * CHANNELS + 2 * patch_pair(), of_group = (scan.width + KEPT_CHANNELS - 1) / KEPT_CHANNELS;
    const i64 state = ((entry * scan.groups + group) * of_group + own / KEPT_CHANNELS) * parts + part;
    Quad* at = const_cast<Quad*>(states) + (state * (ROWS / 4) + patch_quad()) * KEPT_CHANNELS + own % KEPT_CHANNELS;
    return own < scan.width ? reinterpret_cast<Patch*>(at) : nullptr;
  }
  DEVICE Patch* checkpoint(int token) const { return kept(scan.checkpoints, first_chunk + u32(token) / CHUNK); }

  // From the state at one end of the sequence to the one that enters this segment: see splitting.py.
  template <bool REVERSED>
  DEVICE Patch carried(Patch h) const {
    if (!scan.transitions || !has(2 * patch_pair())) return h;
    const int before = first < end ? first : 0, after = length - end + scan.segment_length - 1;
    UNROLL_BY(4) for (int distance = (REVERSED ? after : before) / scan.segment_length; distance > 0; --distance) {
      const int other = REVERSED ? number + distance : number - distance;
      const Patch factor = *kept(scan.transitions, other, 2, 0), added = *kept(scan.transitions, other, 2, 1);
      each_element([&](int c, int n) {
        h[c][n] = (factor[c][n] < 0 || h[c][n] == 0 ? 0 : factor[c][n] * h[c][n]) + added[c][n];
      });
    }
    return h;
  }
};

// ---- The recurrence

using RunOfX = Run<X_FORMAT, X_IN_RUNS>;
using RunOfDt = Run<DT_FORMAT, DT_IN_RUNS>;
using RunOfZ = Run<Z_FORMAT, Z_IN_RUNS>;
using RunOfOut = Run<OUT_FORMAT, OUT_IN_RUNS>;

// What the recurrence needs of a tile, as it was loaded.
struct Loaded {
  RunOfX x;
  RunOfDt dt;
  Projections::Share projections;

  DEVICE void load(const Work& work, int tile_start) {
    x.load(work.scan.x, work.run(tile_start));
    dt.load(work.scan.dt, work.run(tile_start));
    projections = work.projections(tile_start);
  }
};

// One token, for a patch. The assembler moves no load from shared memory before a store to it, so loops that store
// read their next token first.
struct Token {
  ToPatches<Input>::Two inputs;
  Rows B, C;

  DEVICE float dt(int c) const { return inputs.of[c].dt; }
  DEVICE float dt_x(int c) const { return inputs.of[c].dt_x; }
  DEVICE Patch decays(Patch rates) const {
    each_element([&](int c, int n) { rates[c][n] = fast_exp2(dt(c) * rates[c][n]); });
    return rates;
  }
  DEVICE Patch advance(Patch h, const Patch& decays, bool is_restart) const {
    each_element(
        [&](int c, int n) { h[c][n] = fmaf(decays[c][n], RESTARTS && is_restart ? 0 : h[c][n], dt_x(c) * B[n]); });
    return h;
  }
  DEVICE float read_out(const Rows& h) const {
    return fmaf(h[3], C[3], fmaf(h[2], C[2], fmaf(h[1], C[1], h[0] * C[0])));
  }
};

// A tile, as the patches read it. Tokens past the end have a dt of zero, and so leave the state as it is.
struct Staged {
  ToPatches<Input> inputs;
  Projections projections;

  // Token `i` of this thread's run, which has `count` tokens.
  DEVICE TimeStep put(const Loaded& loaded, int i, float bias, int count) {
    if (i == 0) projections.shares[thread_index()] = loaded.projections;
    const TimeStep step(loaded.dt[i] + bias);
    const float dt = i < count ? step.value : 0;
    inputs.in_run(i) = {dt, dt * loaded.x[i]};
    return step;
  }
  DEVICE Token operator[](int token) const {
    const auto& quads = projections.quads[token];
    return {inputs.in_patch(token), quads[0][patch_quad()], quads[1][patch_quad()]};
  }
};

DEVICE void sync_block() { named_barrier_sync(BLOCK_BARRIER, THREADS); }
