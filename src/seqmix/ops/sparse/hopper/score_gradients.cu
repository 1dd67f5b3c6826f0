// The first of two kernels that are the backward where more than 64 heads share their keys. It writes P and dS.
//
// One warpgroup holds Q in registers and finds P. Another holds dO, and finds dS from that P. A producer warpgroup
// brings one stream of stages: a work tile's Q, dO and O, and then its keys 64 at a time.
#include "backward_common.cuh"

constexpr int STAGES = 3;

struct Shared {
  Box stages[STAGES][KEY_SLABS];
  Vector weights[4][WARPGROUP];  // which a thread hands to the same thread of the other warpgroup
  Pipeline<STAGES> pipeline;
  Pipeline<1> handed[4];

  DEVICE Box* stage(int iter) { return stages[u32(iter) % STAGES]; }
};

DEVICE void produce(const Arguments& args, Shared& shared) {
  int iter = 0;
  const auto load = [&](auto gather) {
    shared.pipeline.producer_acquire(iter);
    gather(shared.stage(iter));
    cp_async_arrive(shared.pipeline.full.at(iter++));
  };
  args.each_work_tile([&](const WorkTile& work, int) {
    int row = args.key_row(work, gathered_row());
    load([&](Box* to) { gather_rows<QK_SIZE, 0, KEY_SLABS>(to, args.head_row(args.q, work, gathered_row())); });
    load([&](Box* to) { gather_rows<V_SIZE, 0, VALUE_SLABS>(to, args.head_row(args.d_out, work, gathered_row())); });
    load([&](Box* to) { gather_rows<V_SIZE, 0, VALUE_SLABS>(to, args.head_row(args.out, work, gathered_row())); });
    for (int first = 0; first < work.count; first += 64) {
      const char* key = args.keys.source(row, work.key_head).key;
      row = args.key_row(work, first + 64 + gathered_row());
      load([&](Box* to) { gather_rows<QK_SIZE, 0, KEY_SLABS>(to, key); });
    }
  });
  cp_async_wait();
}

template <bool FINDS_WEIGHTS>
struct Consumer {
  static constexpr int WIDTH = FINDS_WEIGHTS ? QK_WIDTH : V_WIDTH;
  const Arguments& args;
  Shared& shared;
  int iter = 0, key_tiles = 0;
  Fragments<FORMAT, WIDTH> held;
  float statistics[2];  // lse or delta

  template <class Use>
  DEVICE void with_stage(Use use) {
    shared.pipeline.full.wait(iter);
    use(shared.stage(iter));
    shared.pipeline.consumer_release(iter++);
  }

  DEVICE void begin_work_tile(const WorkTile& work) {
    UNROLL for (int lower = 0; lower < 2; ++lower)
      statistics[lower] = FINDS_WEIGHTS ? args.lse_of(work, own_row(lower)) : 0;
    UNROLL for (int i = 0; i < 2; ++i) {
      with_stage([&](const Box* rows) {
        if (i == !FINDS_WEIGHTS) held = load_rows<FORMAT>(*reinterpret_cast<const Tile<64, WIDTH>*>(rows));
      });
    }
    with_stage([&](const Box* out) {
      UNROLL for (int k_step = 0; k_step < (FINDS_WEIGHTS ? 0 : WIDTH / 16); ++k_step) {
        Fragments<FORMAT, 16> own;
        ldmatrix<false>(own.x, matrix_row<false>(out, k_step));
        UNROLL for (int pair = 0; pair < 4; ++pair)
          add_dot(statistics[pair % 2], own[pair], held[4 * k_step + pair]);
      }
    });
    UNROLL for (int lower = 0; lower < (FINDS_WEIGHTS ? 0 : 2); ++lower)
      statistics[lower] = args.finish_delta(work, own_row(lower), statistics[lower]);
  }

  DEVICE void iterate(Square& target, int keys) {
    Accumulator<64> products;
    with_stage([&](const Box* k) {
      fence_async_proxy();  // for the writes of cp.async
      gemm(products, OVERWRITE, held, k_major(k));
      gemm_wait<0>(products);
    });
    Fragments<FORMAT, 64> found;
    Pipeline<1>& handed = shared.handed[warp()];
    if (FINDS_WEIGHTS) {
      found = args.weights(products, statistics, keys);
      handed.producer_acquire(key_tiles);
    } else {
      handed.full.wait(key_tiles);
    }
    UNROLL for (int i = 0; i < 4; ++i) {
      Vector& slot = shared.weights[i][thread_index() % WARPGROUP];
      if (FINDS_WEIGHTS) {
        slot = {{found.x[4 * i], found.x[4 * i + 1], found.x[4 * i + 2], found.x[4 * i + 3]}};
        continue;
      }
      const auto weights = unpacked(slot);
      UNROLL for (int pair = 0; pair < 4; ++pair) {
        const Pair x = args.score_gradients(weights[pair], products[4 * i + pair], statistics[pair % 2]);
        found.x[4 * i + pair] = pack<FORMAT>(x.x, x.y);
      }
    }
    FINDS_WEIGHTS ? handed.producer_commit(key_tiles) : handed.consumer_release(key_tiles);
    store_rows(target.rows[0], 8, 64, 64, found);
    ++key_tiles;
  }

  DEVICE void run() {
    args.each_work_tile([&](const WorkTile& work, int number) {
      begin_work_tile(work);
      for (int first = 0; first < work.count; first += 64) {
        iterate(args.squares_of(number, first / 64)[!FINDS_WEIGHTS], work.count - first);
        sync_warp();
      }
    });
  }
};

using Budget = RegisterBudget<2, 56>;

KERNEL(seqmix_sparse_attention_hopper_score_gradients, Budget::THREADS, Shared, Arguments) {
  Shared& shared = shared_memory<Shared>();
  if (thread_index() == 0) {
    shared.pipeline.full.init(WARPGROUP);
    shared.pipeline.empty.init(8);
    for (auto& pipeline : shared.handed) pipeline.init(1);
  }
  sync_after_init(Budget::THREADS);
  if (Budget::is_producer()) {
    Budget::become_producer();
    produce(args, shared);
  } else {
    Budget::become_consumer();
    warpgroup() == 0 ? Consumer<true>{args, shared}.run() : Consumer<false>{args, shared}.run();
  }
}
