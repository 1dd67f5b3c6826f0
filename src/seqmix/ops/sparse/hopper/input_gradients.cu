// The second kernel after score_gradients.cu. From P and dS, it finds dQ and dK for two work tiles of one key list, so
// 128 heads cost the atomics of 64. Nothing here sums over channels, so each CTA takes a part of them.
//
//   two query warpgroups     each load one work tile's operands, and add dQ += dS K
//   two scatter warpgroups   find dK = dS^T Q + P^T dO in alternate iterations, and add it to the totals meanwhile
#include "backward_common.cuh"

constexpr int WIDTH = 64 * PART_SLABS, PARTS = (KEY_SLABS + PART_SLABS - 1) / PART_SLABS;

struct Stage {
  Box k[PART_SLABS], weights[2], d_scores[2];
};
struct Shared {
  Box q[2][PART_SLABS], d_out[2][PART_SLABS];
  Stage stages[2];
  Pipeline<2> pipeline;
};

// So many slabs of a part's channels, from FIRST_SLAB on.
template <int SIZE, int FIRST_SLAB, int SLABS, int PART = 0>
DEVICE void gather_part(Box* boxes, const char* row, int part) {
  if constexpr (PART < PARTS) {
    if (part != PART) return gather_part<SIZE, FIRST_SLAB, SLABS, PART + 1>(boxes, row, part);
    gather_rows<SIZE - PART * WIDTH, FIRST_SLAB, SLABS>(boxes, row ? row + 2 * PART * WIDTH : nullptr);
  }
}

DEVICE void find_query_gradients(const Arguments& args, Shared& shared, int number, int part, int wg) {
  const WorkTile work = args.work_tile(number);
  const auto load = [&](int iter, int key_row) {
    Stage& stage = shared.stages[iter % 2];
    const Square* squares = args.squares_of(number, iter);
    const char* key = args.keys.source(key_row, work.key_head).key;
    shared.pipeline.producer_acquire(iter);
    wg == 0 ? gather_part<QK_SIZE, 0, 1>(stage.k, key, part)
            : gather_part<QK_SIZE, 1, PART_SLABS - 1>(stage.k, key, part);
    each_vector([&](u32 row, u32 vector) {
      cp_async_streaming(address_of(&stage.weights[wg].at(row, vector)), &squares[0].rows[row][vector]);
      cp_async_streaming(address_of(&stage.d_scores[wg].at(row, vector)), &squares[1].rows[row][vector]);
    });
    cp_async_arrive(shared.pipeline.full.at(iter));
  };
  const int iters = (work.count + 63) / 64;
  if (iters > 0) {
    const int rows[2] = {args.key_row(work, gathered_row()), args.key_row(work, 64 + gathered_row())};
    gather_part<QK_SIZE, 0, PART_SLABS>(shared.q[wg], args.head_row(args.q, work, gathered_row()), part);
    gather_part<V_SIZE, 0, PART_SLABS>(shared.d_out[wg], args.head_row(args.d_out, work, gathered_row()), part);
    NO_UNROLL for (int iter = 0; iter < min(iters, 2); ++iter)
      load(iter, iter ? rows[1] : rows[0]);
  }
  Accumulator<WIDTH> d_q = {};
  for (int iter = 0; iter < iters; ++iter) {
    const Stage& stage = shared.stages[iter % 2];
    shared.pipeline.full.wait(iter);
    fence_async_proxy();  // for the writes of cp.async
    const int later_row = args.key_row(work, 64 * (iter + 2) + gathered_row());
    gemm<64, FORMAT>(d_q, ADD, k_major(stage.d_scores + wg), mn_major(stage.k));
    gemm_wait<0>(d_q);
    shared.pipeline.consumer_release(iter);
    if (iter + 2 < iters) load(iter + 2, later_row);
    sync_warp();
  }
  args.store_query_gradients(work, part * WIDTH, d_q);
}

DEVICE void find_key_gradients(const Arguments& args, Shared& shared, int number, int part, int first_iter) {
  const WorkTile work = args.work_tile(number);
  const Stage& stage = shared.stages[first_iter];
  for (int iter = first_iter; 64 * iter < work.count; iter += 2) {
    Accumulator<WIDTH> d_k;
    shared.pipeline.full.wait(iter);
    fence_async_proxy();
    const int key_row = args.key_row(work, 64 * iter + gathered_row());
    wgmma_fence();
    gemm_append<128, FORMAT>(d_k, OVERWRITE, mn_major(stage.d_scores), mn_major<PART_SLABS>(shared.q[0]));
    gemm_append<128, FORMAT>(d_k, ADD, mn_major(stage.weights), mn_major<PART_SLABS>(shared.d_out[0]));
    wgmma_commit();
    gemm_wait<0>(d_k);
    shared.pipeline.consumer_release(iter);
    const Targets targets(args, work.key_head, key_row, part * WIDTH / 32);
    UNROLL for (int line = 0; line < WIDTH / 32; ++line) {
      if (LINES % (WIDTH / 32) == 0 || part * WIDTH / 32 + line < LINES) targets.add(Lines(d_k.x + 16 * line), line);
    }
    sync_warp();
  }
}

KERNEL(seqmix_sparse_attention_hopper_input_gradients, 4 * WARPGROUP, Shared, Arguments) {
  Shared& shared = shared_memory<Shared>();
  const u32 block = block_index(), pairs = args.chunk / 2;
  const int number = 2 * (args.by_part ? block % pairs : block / PARTS),
            part = args.by_part ? block / pairs : block % PARTS;
  const int role = warpgroup();
  if (args.work_tile(number).count == KeyLists::PADDING) return;
  if (thread_index() == 0) {
    shared.pipeline.full.init(2 * WARPGROUP);
    shared.pipeline.empty.init(12);
  }
  sync_after_init(4 * WARPGROUP);
  if (role < 2)
    find_query_gradients(args, shared, number + role, part, role);
  else
    find_key_gradients(args, shared, number, part, role - 2);
}
