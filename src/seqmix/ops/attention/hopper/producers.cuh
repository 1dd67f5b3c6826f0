// The producer warps of attention's kernels.
#pragma once
#include "clearing_loader.cuh"
#include "tile_scheduler.cuh"

// The pipeline of K tiles or of V tiles, in the kernels whose work tiles are queries.
template <int CHANNELS, int DEPTH>
struct KVPipeline {
  using Keys = Tile<INNER, CHANNELS>;
  struct Barriers {
    Pipeline<DEPTH> pipeline;
    MBarriers<1> landed;
    MBarriers<2> peer_is_ready;  // if MULTICASTS
    DEVICE void init(int consumer_warps) {
      pipeline.init(consumer_warps);
      landed.init(1);
      if (MULTICASTS) peer_is_ready.init(1);
    }
  };
  Keys (&tiles)[DEPTH];
  Barriers& barriers;

  DEVICE const Keys& tile(int iter) const { return tiles[u32(iter) % DEPTH]; }
  DEVICE void wait(int iter) const { barriers.pipeline.full.wait(iter); }
  DEVICE void consumer_release(int iter) const { barriers.pipeline.consumer_release(iter); }

  DEVICE static void load_pages(const Tensor& x, Keys& keys, const InnerTile& record, u32 mbarrier) {
    NO_UNROLL for (int run = 0; run < PAGE_RUNS; ++run) {
      const Position at = {record.pages[run], record.places[run], record.at.head, 0};
      x.load(keys, own_part<CHANNELS>(at), mbarrier, run * PAGE_ROWS);
    }
  }

  // Each CTA of the cluster loads half of the tile's rows for both.
  DEVICE static void multicast(const Tensor& x, Keys& keys, Position at, u32 mbarrier) {
    const int first_row = cluster_rank() * INNER / 2;
    UNROLL for (int i = 0; i < Keys::SLABS; ++i)
      tma_multicast(address_of(keys.slabs[i].vectors[first_row]), x.map,
                    {at.batch, at.token + first_row, at.head, 64 * i}, mbarrier);
  }

  // The main loop of the pipeline's producer warp. Rows need no clearing if they only meet masked scores. The pipeline
  // that the consumers release last also `frees_inner_tiles`, the scheduler's records.
  template <class Scheduler>
  DEVICE void load(const Common& common, const Tensor& x, Scheduler& scheduler, bool clears,
                   bool frees_inner_tiles) const {
    ClearingLoader loader{barriers.landed};
    for (int number = 0, iter = 0;; ++number) {
      const int iters = scheduler.wait_work_tile(number);
      if (iters < 0) return;
      scheduler.work_pipeline.consumer_release(number);
      for (const int end = iter + iters; iter < end; ++iter) {
        barriers.pipeline.producer_acquire(iter);
        if (frees_inner_tiles && iter >= DEPTH) scheduler.inner_pipeline.consumer_release(iter - DEPTH);
        const InnerTile& record = scheduler.wait_inner_tile(iter);
        Keys& keys = tiles[u32(iter) % DEPTH];
        const bool ragged = clears && (HAS_DEAD_KEYS ? record.partial : common.packed() && record.rows < INNER);
        if (MULTICASTS) {
          if (lane() == 0) mbarrier_arrive_remote(remote_address(barriers.peer_is_ready.at(iter), cluster_rank() ^ 1));
          barriers.peer_is_ready.wait(iter);
        }
        const auto start = [&](u32 mbarrier) {
          if (MULTICASTS) return multicast(x, keys, record.at, mbarrier);
          PAGED ? load_pages(x, keys, record, mbarrier) : x.load(keys, own_part<CHANNELS>(record.at), mbarrier);
        };
        loader.fill(barriers.pipeline.full.at(iter), sizeof(keys), start, ragged,
                    {record.rows, HAS_DEAD_KEYS ? record.live : nullptr}, keys);
      }
    }
  }
};

// The query at one of a work tile's rows, from that at its first.
DEVICE Position query_of_row(Position first, u32 row) {
  if (MULTICASTS) row += cluster_rank() * OUTER * PACKED_HEADS / 2;
  const u32 head = PACKED_HEADS > 1 ? row / OUTER : 0;
  return {first.batch, first.token + int(row - head * OUTER), first.head + int(head), 0};
}

// The main loop of the producer warp that loads each consumer's 64 query rows, in runs of one head. `load` takes the
// consumer, the run's first row, its position and the mbarrier. The rows have only one stage, so they are prefetched to
// the L2 cache first.
template <class Scheduler, int CONSUMERS, class Prefetch, class Load>
DEVICE void load_queries(Scheduler& scheduler, Pipeline<1> (&pipelines)[CONSUMERS], u32 bytes, Prefetch prefetch,
                         Load load) {
  constexpr int RUN = OUTER < 64 ? OUTER : 64;
  for (int number = 0; scheduler.wait_work_tile(number) >= 0; ++number) {
    const Position first = scheduler.work_tile(number).at;
    scheduler.work_pipeline.consumer_release(number);
    UNROLL for (int row = 0; row < 64 * CONSUMERS; row += RUN) {
      if (lane() == 0 && number > 0) prefetch(query_of_row(first, row));
    }
    UNROLL for (int wg = 0; wg < CONSUMERS; ++wg) {
      pipelines[wg].producer_acquire(number);
      if (lane() != 0) continue;
      const u32 mbarrier = pipelines[wg].full.expect_tx(number, bytes);
      UNROLL for (int row = 0; row < 64; row += RUN)
        load(wg, row, query_of_row(first, 64 * wg + row), mbarrier);
    }
  }
}
