// KDA's forward state pass over chunks that channel_prepare.cu has prepared. One warp only loads them.
#include "channel_advance.cuh"

// See kernels.py.
struct Arguments {
  FIELDS_OF_Arguments;
};

constexpr u32 STAGES = 2;
using Budget = RegisterBudget<2, 40>;

struct Barriers {
  MBarriers<STAGES> loaded, consumed;

  DEVICE void init() {
    loaded.init(1);
    consumed.init(2);
  }
};

struct Shared {
  PreparedChunk chunks[STAGES];
  Box values[STAGES][2], v_new[2];
  SavedState state;
  Barriers barriers;
  StreamKScheduler scheduler;
  AllRows<2> whole_state, whole_v_new;
};

DEVICE void load_chunks(const Arguments& args, const UniformWorkTile& work, Shared& shared) {
  // A transition needs neither Q nor P.
  constexpr u32 FIRST = TRANSITIONS ? 2 * BOX_BYTES : 0, END = OFFSET_OF(PreparedChunk, factors) + sizeof(Factors);
  for (int chunk = 0; chunk < work.chunks; ++chunk) {
    const char* from = reinterpret_cast<const char*>(args.prepared + work.entry(chunk)) + FIRST;
    if (chunk >= STAGES) {
      bulk_prefetch(from, END - FIRST);
      if (!work.from_identity) args.v.prefetch<2>(work.values(chunk));
      shared.barriers.consumed.wait(chunk - STAGES);
    }
    const u32 mbarrier =
        shared.barriers.loaded.expect_tx(chunk, END - FIRST + (work.from_identity ? 0 : 2 * BOX_BYTES));
    bulk_load(address_of(&shared.chunks[chunk % STAGES]) + FIRST, from, END - FIRST, mbarrier);
    if (!work.from_identity) args.v.load<2>(shared.values[chunk % STAGES], work.values(chunk), mbarrier);
  }
}

DEVICE void carry_state(const Arguments& args, const UniformWorkTile& work, Shared& shared, int wg) {
  State state = first_state(args.common.state_pass.params, shared.scheduler, wg);
  for (int chunk = 0; chunk < work.chunks; ++chunk) {
    PreparedChunk& own = shared.chunks[chunk % STAGES];
    const Stage stage = {
        {own.operands, own.scales}, own.factors,     own.squares, nullptr, shared.values[chunk % STAGES][wg],
        shared.state.boxes[wg],     shared.v_new[wg]};
    shared.barriers.loaded.wait(chunk);
    advance(args, work, shared, stage, wg, chunk, warp_uniform(own.scales.is_mild), state, [&] {
      sync_warpgroup();  // all its warps are done with the last chunk
      if (!leads_warpgroup() || chunk == 0) return;
      tma_store_wait<0>();
      shared.barriers.consumed.arrive(chunk - 1);
    });
  }
  store_last_state(args.common.state_pass.params, shared.scheduler, wg, state);
}

KERNEL(seqmix_delta_channel_prepared, Budget::THREADS, Shared, Arguments) {
  static_assert(!SCALED && !REPLAYS);
  Shared& shared = shared_memory<Shared>();
  const SchedulerParams& params = args.common.state_pass.params;
  const auto next = [&](bool is_first) {
    return next_work_tile<Budget::THREADS, /*REVERSED=*/false>(args.common.state_pass, shared, is_first);
  };
  if (!next(true)) return;
  if (Budget::is_producer()) {
    Budget::become_producer();
    do {
      const UniformWorkTile work(params, shared.scheduler.work_tile);
      if (leads_warpgroup()) load_chunks(args, work, shared);
      sync_warp();
    } while (next(false));
  } else {
    Budget::become_consumer();
    do {
      carry_state(args, UniformWorkTile(params, shared.scheduler.work_tile), shared, warpgroup());
      if (leads_warpgroup()) tma_store_wait<0>();
    } while (next(false));
  }
}
