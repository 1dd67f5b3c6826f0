// Prepares all of KDA's chunks side by side, for a call whose time is split: its transitions and its state pass would
// otherwise each prepare them again. A CTA takes one chunk of `cta_group_size` heads, one in each iteration.
#include "channel_preparing.cuh"

template <class Part>
DEVICE void send(Part& to, const Part& from) {
  bulk_store(&to, address_of(&from), sizeof(Part));
}
// A head's inverse is ready an iteration after its operands.
DEVICE void send_squares(const Preparer& preparer, int head) {
  PreparedChunk& to = preparer.args.prepared[preparer.work.entry(head)];
  send(to.squares, preparer.shared.squares[head % STAGES]);
  send(to.factors, preparer.shared.factors[head % FACTOR_STAGES]);
  tma_store_commit();
}
DEVICE void send_operands(const Preparer& preparer, int head, bool mild) {
  PreparedChunk& to = preparer.args.prepared[preparer.work.entry(head)];
  preparer.shared.scales[head % STAGES].is_mild = mild;
  fence_async_proxy();
  send(to.operands, preparer.shared.operands[head % STAGES]);
  send(to.scales, preparer.shared.scales[head % STAGES]);
  tma_store_commit();
}

DEVICE void prepare_heads(const Preparer& preparer) {
  const int heads = preparer.work.chunks;
  for (int head = 0; head < heads; ++head) {
    const bool mild = preparer.prepare(warp_uniform(head), [] {});
    if (thread_index() == 0) {
      if (head > 0) send_squares(preparer, head - 1);
      send_operands(preparer, head, mild);
    }
    sync_warp();
  }
  preparer.shared.barriers.measured.wait(heads);
  if (thread_index() == 0) send_squares(preparer, heads - 1);
}

KERNEL(seqmix_delta_channel_prepare, Budget::THREADS, Shared, Arguments) {
  Shared& shared = shared_memory<Shared>();
  const SchedulerParams& params = args.common.state_pass.params;
  WorkTile tile = {params.chunk(block_index() / params.work_groups())};
  tile.tile_id = block_index() / params.work_groups();
  tile.state_tile = block_index() % params.work_groups() * params.cta_group_size;
  if (warp_uniform(tile.length) == 0) return;
  init_barriers<Budget::THREADS>(shared.barriers);
  if (Budget::is_producer()) {
    Budget::become_producer();
    Inverter{args, UniformWorkTile(params, tile), shared}.run();
  } else {
    Budget::become_consumer();
    prepare_heads({args, UniformWorkTile(params, tile), shared, warpgroup()});
  }
  if (leads_warpgroup()) tma_store_wait<0>();
}
