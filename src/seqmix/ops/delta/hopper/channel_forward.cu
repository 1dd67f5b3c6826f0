// KDA's forward pass in one kernel. Two warpgroups prepare a chunk, and then take the state through the one before,
// while the third inverts. Only the output leaves the chip, unless S, E, P and T are kept for the backward.
#include "channel_advance.cuh"
#include "channel_preparing.cuh"

struct Mainloop : Preparer {
  State state;

  // After this warpgroup's stores have been awaited.
  DEVICE void load_values(int chunk) const {
    if (chunk < 0 || work.from_identity) return;
    args.v.load<1>(&shared.values[wg], work.values(chunk, wg),
                   shared.barriers.values_loaded[wg].expect_tx(chunk, BOX_BYTES));
  }

  DEVICE void take_chunk(int chunk, bool mild) {
    Box* squares = shared.squares[chunk % STAGES];
    const Stage stage = {
        decayed_at(chunk), shared.factors[chunk % FACTOR_STAGES], squares,    &shared.score_scales[chunk % STAGES],
        shared.values[wg], shared.operands[chunk % STAGES][wg],   squares[wg]};
    advance(args, work, shared, stage, wg, chunk, mild, state, [&] {
      if (!work.from_identity) shared.barriers.values_loaded[wg].wait(chunk);
    });
  }

  DEVICE void replay_next_head(int chunk) {
    const auto rows = [&](int later) {
      return state_rows(args.common.state_pass.params, shared.scheduler, wg, chunk + later);
    };
    rows(0).store_last(state);
    if (warp_uniform(warp()) == 0 && chunk + 2 < work.chunks) rows(2).prefetch();
    if (chunk + 1 < work.chunks) state = rows(1).first();
  }

  DEVICE void run() {
    state = first_state(args.common.state_pass.params, shared.scheduler, wg);
    bool mild = false;
    for (int chunk = -1; chunk < work.chunks; ++chunk) {
      wg = warpgroup();  // found anew, or what depends on it would be kept, and spill
      bool next_mild = false;
      if (chunk + 1 < work.chunks) {
        next_mild = prepare(chunk + 1, [&] { load_values(chunk); });
      } else if (chunk >= 0) {
        sync_block();
        if (leads_warpgroup()) {
          tma_store_wait<0>();
          load_values(chunk);
        }
        shared.barriers.measured.wait(chunk + 1);
      }
      if (chunk >= 0) take_chunk(chunk, mild);
      mild = next_mild;
      if (REPLAYS && chunk >= 0) replay_next_head(chunk);
    }
    if (!REPLAYS) store_last_state(args.common.state_pass.params, shared.scheduler, wg, state);
  }
};

KERNEL(seqmix_delta_channel_forward, Budget::THREADS, Shared, Arguments) {
  Shared& shared = shared_memory<Shared>();
  const auto next = [&](bool is_first) {
    return next_work_tile<Budget::THREADS, /*REVERSED=*/false>(args.common.state_pass, shared, is_first);
  };
  if (!next(true)) return;
  if (Budget::is_producer()) {
    Budget::become_producer();
    do {
      Inverter{args, UniformWorkTile(args.common.state_pass.params, shared.scheduler.work_tile), shared}.run();
      if (leads_warpgroup()) tma_store_wait<0>();
    } while (next(false));
  } else {
    Budget::become_consumer();
    do {
      Mainloop{{args, UniformWorkTile(args.common.state_pass.params, shared.scheduler.work_tile), shared, warpgroup()}}
          .run();
      if (leads_warpgroup()) tma_store_wait<0>();
    } while (next(false));
  }
}
