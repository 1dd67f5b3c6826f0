// The selective scan's forward pass. Its bound is the special function unit, which takes each token's exponentials.
#include "scan.cuh"

// See kernels.py. `out` and `final` may be null.
struct Arguments {
  FIELDS_OF_Arguments;
};

struct Shared {
  Staged tile;
  RowSums y;
};

KERNEL(seqmix_selective_scan_hopper_forward, THREADS, Shared, Arguments) {
  Shared& shared = shared_memory<Shared>();
  const Scan& scan = args.scan;
  const Work work(scan);
  Loaded next;
  next.load(work, work.first);
  const Patch rates = work.rates();
  const float bias = work.of_run(scan.dt_bias), skip = work.of_run(scan.D);
  const float unserved = work.own_slot == PADDING_SLOT ? 0 : as_float(~0u);
  Patch h = work.carried<false>(work.load(args.initial, work.first_slot));
  u64 restarts = 0;

  for (int token = work.first; token < work.end; token += TILE, restarts >>= TILE) {
    if (token % CHUNK == 0) {
      restarts = work.restarts(token);
      if (Patch* checkpoint = work.checkpoint(token); scan.checkpoints && checkpoint) *checkpoint = h;
    }
    const RunPlace place = work.run(token);
    float x[RUN], out[RUN];
    UNROLL for (int i = 0; i < RUN; ++i) {
      shared.tile.put(next, i, bias, place.count);
      x[i] = next.x[i];
    }
    next.load(work, token + TILE);
    RunOfZ z;
    if constexpr (GATED) z.load(scan.z, place);
    sync_block();

    float y[TILE][2];  // stored last, so that no load waits behind a store
    UNROLL for (int i = 0; i < TILE; ++i) {
      const Token own = shared.tile[i];
      h = own.advance(h, own.decays(rates), restarts >> i & 1);
      UNROLL for (int c = 0; c < 2; ++c)
        y[i][c] = own.read_out(h[c]);
    }
    UNROLL for (int i = 0; i < 2 * TILE; ++i)
      shared.y.in_patch(i / 2, i % 2) = y[i / 2][i % 2];
    sync_block();

    UNROLL for (int i = 0; i < RUN; ++i) {
      out[i] = fmaf(skip, x[i], shared.y.in_run(i));
      if constexpr (GATED) out[i] *= z[i] * sigmoid(z[i]);
      if (work.own_slot < 0) out[i] = unserved;
    }
    if (args.out.data) RunOfOut::store(args.out, place, out);
  }
  const bool is_last = work.end == work.length && (work.first < work.end || work.first == 0);
  work.store(args.final, is_last ? work.sequence : -1, h);
}
