// The loading warps of attention's kernels.
#pragma once
#include "clearing_loader.cuh"
#include "jobs.cuh"

// By query: the tiles of k or of v, on their way to the consumers.
template <int CHANNELS, int DEPTH>
struct KeyStream {
  using Keys = Tile<INNER, CHANNELS>;
  struct Barriers {
    Pipeline<DEPTH> pipeline;
    MBarriers<1> landed;
    DEVICE void init(int consumer_warps) {
      pipeline.init(consumer_warps);
      landed.init(1);
    }
  };
  Keys (&tiles)[DEPTH];
  Barriers& barriers;

  DEVICE const Keys& tile(int step) const { return tiles[u32(step) % DEPTH]; }
  DEVICE void wait(int step) const { barriers.pipeline.full.wait(step); }
  DEVICE void consumer_release(int step) const { barriers.pipeline.consumer_release(step); }

  DEVICE static void load_pages(const Tensor& x, Keys& keys, const Step& record, u32 mbarrier) {
    NO_UNROLL for (int piece = 0; piece < PIECES; ++piece) {
      UNROLL for (int i = 0; i < Keys::SLABS; ++i) {
        const Position at = {record.pages[piece], record.places[piece], record.at.head, 64 * i};
        tma_load(address_of(keys.slabs[i].vectors[piece * PAGE_ROWS]), x.map, at, mbarrier);
      }
    }
  }

  // A warp's whole work. Rows need no clearing if they only meet masked scores. The stream that the consumers release
  // last `frees_steps`.
  template <class AnySchedule>
  DEVICE void load(const Common& common, const Tensor& x, AnySchedule& schedule, bool clears, bool frees_steps) const {
    ClearingLoader loader{barriers.landed};
    for (int number = 0, step = 0;; ++number) {
      const int steps = schedule.await_job(number);
      if (steps < 0) return;
      schedule.jobs.consumer_release(number);
      for (const int end = step + steps; step < end; ++step) {
        barriers.pipeline.producer_acquire(step);
        if (frees_steps && step >= DEPTH) schedule.steps.consumer_release(step - DEPTH);
        const Step& record = schedule.await_step(step);
        Keys& keys = tiles[u32(step) % DEPTH];
        const bool ragged = clears && (HAS_DEAD_KEYS ? record.partial : common.packed() && record.rows < INNER);
        const auto start = [&](u32 mbarrier) {
          PAGED ? load_pages(x, keys, record, mbarrier) : x.load(keys, record.at, mbarrier);
        };
        loader.fill(barriers.pipeline.full.at(step), sizeof(keys), start, ragged,
                    {record.rows, HAS_DEAD_KEYS ? record.live : nullptr}, keys);
      }
    }
  }
};

// By query, a warp's whole work: each consumer's own 64 rows of each job. `load` takes the consumer, the position and
// the mbarrier. The rows have only one buffer, so they are fetched to the L2 cache first.
template <class AnySchedule, int CONSUMERS, class Prefetch, class Load>
DEVICE void load_queries(AnySchedule& schedule, Pipeline<1> (&pipelines)[CONSUMERS], u32 bytes, Prefetch prefetch,
                         Load load) {
  for (int number = 0; schedule.await_job(number) >= 0; ++number) {
    const Position first = schedule.job(number).at;
    schedule.jobs.consumer_release(number);
    const auto at = [&](int consumer) { return Position{first.batch, first.token + 64 * consumer, first.head, 0}; };
    UNROLL for (int consumer = 0; consumer < CONSUMERS; ++consumer) {
      if (lane() == 0 && number > 0) prefetch(at(consumer));
    }
    UNROLL for (int consumer = 0; consumer < CONSUMERS; ++consumer) {
      pipelines[consumer].producer_acquire(number);
      if (lane() == 0) load(consumer, at(consumer), pipelines[consumer].full.expect_tx(number, bytes));
    }
  }
}
