// Prepares all of KDA's chunks side by side, for a call whose time is split: its transitions and its state pass would
// otherwise each prepare them again. A CTA takes one chunk of `cta_group_size` heads, one in each iteration.
#include "channel_preparing.cuh"

DEVICE void prepare_heads(const Preparer& preparer) {
  const UniformWorkTile& work = preparer.work;
  Shared& shared = preparer.shared;
  const auto send = [](auto& to, const auto& from) { bulk_store(&to, address_of(&from), sizeof(to)); };
  for (int head = 0; head <= work.chunks; ++head) {
    if (head < work.chunks) {
      const bool mild = preparer.prepare(head, [] {});
      if (thread_index() == 0) shared.scales[head % STAGES].is_mild = mild;
    } else {
      shared.barriers.measured.wait(head);
    }
    if (thread_index() == 0) {
      fence_async_proxy();
      if (head > 0) {  // whose inverse is ready only now
        PreparedChunk& last = preparer.args.prepared[work.entry(head - 1)];
        send(last.squares, shared.squares[(head - 1) % STAGES]);
        send(last.factors, shared.factors[(head - 1) % FACTOR_STAGES]);
      }
      tma_store_commit();
      if (head < work.chunks) {
        PreparedChunk& own = preparer.args.prepared[work.entry(head)];
        send(own.operands, shared.operands[head % STAGES]);
        send(own.scales, shared.scales[head % STAGES]);
      }
      tma_store_commit();
    }
    sync_warp();
  }
}

KERNEL(seqmix_delta_channel_prepare, Budget::THREADS, Shared, Arguments) {
  Shared& shared = shared_memory<Shared>();
  const SchedulerParams& params = args.common.state_pass.params;
  WorkTile tile = {params.chunk(block_index() / params.work_groups())};
  tile.tile_id = block_index() / params.work_groups();
  tile.state_tile = block_index() % params.work_groups() * params.cta_group_size;
  if (warp_uniform(tile.length) == 0) return;
  if (thread_index() == 0) {
    shared.barriers.init();
    fence_async_proxy();
  }
  named_barrier_sync(OWN_BARRIERS, Budget::THREADS);
  if (Budget::is_producer()) {
    Budget::become_producer();
    Inverter{args, UniformWorkTile(params, tile), shared}.run();
  } else {
    Budget::become_consumer();
    prepare_heads({args, UniformWorkTile(params, tile), shared, warpgroup()});
  }
  if (leads_warpgroup()) tma_store_wait<0>();
}
