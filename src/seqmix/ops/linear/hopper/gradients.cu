// Linear attention's gradients of q, k and the gates, for all chunks in parallel, from each chunk's entering state S
// and its leaving state's gradient D. chunked/triton/gradients.py has the equations.
//
// A work tile is one chunk of one work group of V slices that share q and k. It takes its V slices one after another,
// and sums their gradients in registers. One warpgroup finds dQ and the other dK, as mirror images with their own
// tokens as rows:
//
//   dQ += e^G (dO S^T) + (dO V^T * decay) W        dK += beta (e^(G_C - G) (V D^T) + (V dO^T * decay) Q)
//
// So each sums only along rows, and both find every pair's term of the gates' gradient from the same numbers. A
// launch takes one key slice.
#include "v_slices.cuh"

// Per token of a chunk and V slice: see chunked/shared_triton/finishing.py.
struct TokenGradients {
  float running[CHUNK], carried[CHUNK], beta[CHUNK];
};

// See kernels.py.
struct Arguments {
  FIELDS_OF_Arguments;
};

constexpr int STAGES = 2, CONSUMER_WARPS = 8;
using Budget = RegisterBudget<2, 24>;
enum Role { LOADS, SUMS_TOKENS, SUMS_SKIP };  // of the producer warpgroup's warps

struct Stage {
  Tile<CHUNK, VALUES> v, d_out;
  SavedState state, d_state;
};
// Per token of one V slice: the parts of q . dQ and of k . dK, the latter without beta. Those of pairs lack the scale.
struct Sums {
  float through_state[2][CHUNK], through_pairs[2][CHUNK];
  float own[CHUNK];  // of k . dK, through the key's own query
};
struct Shared {
  Tile<CHUNK, KEYS> q, k;
  Box products[3];  // of Q K^T, by the sum of a block's row and column
  Stage stages[STAGES];
  Gates gates[STAGES];
  Sums sums[STAGES];
  Pipeline<1> keys;
  Pipeline<STAGES> v_slices;
  MBarriers<STAGES> summed;
  MBarriers<1> landed;
};

DEVICE int key_slice(const Arguments& args) { return KEY_SLICES > 1 ? args.key_slice : 0; }

struct GradientTile {
  Segment chunk;
  int tile_id, work_group;
  int number, first_iter;  // among this block's work tiles, and among their V slices

  DEVICE Position keys(const Arguments& args) const {
    return {chunk.batch, chunk.start, work_group * args.members / (args.params.group * args.params.slices),
            KEYS * key_slice(args)};
  }
  DEVICE VSlice v_slice(const Arguments& args, int member) const {
    return {args.params, work_group * args.members + member};
  }
};

// A block takes every `blocks`-th work tile.
template <class Take>
DEVICE void each_work_tile(const Arguments& args, Take take) {
  for (int index = block_index(), number = 0; index < args.params.tile_ids * args.work_groups; index += args.blocks) {
    const int tile_id = index / args.work_groups;
    const Segment listed = args.params.chunk(tile_id);
    const Segment chunk = {warp_uniform(listed.batch), warp_uniform(listed.start), warp_uniform(listed.length)};
    if (chunk.length == 0) continue;
    take(GradientTile{chunk, tile_id, args.first_work_group + index % args.work_groups, number, number * args.members});
    ++number;
  }
}

// q and k have room only when the work tile before has ended. Until then they go to the L2 cache, and its first V slice
// to its buffer.
DEVICE void load_work_tiles(const Arguments& args, Shared& shared) {
  ClearingLoader loader{shared.landed};
  each_work_tile(args, [&](const GradientTile& work) {
    const UsableRows usable = {work.chunk.length, nullptr};
    const bool ragged = args.params.segment_table && work.chunk.length < CHUNK;  // TMA pads a dense sequence
    if (lane() == 0) {
      args.q.prefetch<2>(work.keys(args));
      args.k.prefetch<2>(work.keys(args));
    }
    NO_UNROLL for (int member = 0; member < args.members; ++member) {
      const int iter = work.first_iter + member;
      const VSlice v_slice = work.v_slice(args, member);
      Stage& stage = shared.stages[iter % STAGES];
      const auto load_v_slice = [&](u32 mbarrier) {
        const Position at = {work.chunk.batch, work.chunk.start, v_slice.head, v_slice.first_value};
        const Gates* gates = args.gates + i64(work.tile_id) * args.params.heads + v_slice.head;
        bulk_load(address_of(&shared.gates[iter % STAGES]), gates, sizeof(Gates), mbarrier);
        args.v.load(stage.v, at, mbarrier);
        args.d_out.load(stage.d_out, at, mbarrier);
        bulk_load(address_of(&stage.state), args.states.at(work.tile_id, v_slice, key_slice(args)), sizeof(SavedState),
                  mbarrier);
        bulk_load(address_of(&stage.d_state), args.d_states.at(work.tile_id, v_slice, key_slice(args)),
                  sizeof(SavedState), mbarrier);
      };
      shared.v_slices.producer_acquire(iter);
      loader.fill(shared.v_slices.full.at(iter), sizeof(Stage) + sizeof(Gates), load_v_slice, ragged, usable, stage.v,
                  stage.d_out);
      if (member > 0) continue;
      const auto load_keys = [&](u32 mbarrier) {
        args.q.load(shared.q, work.keys(args), mbarrier);
        args.k.load(shared.k, work.keys(args), mbarrier);
      };
      shared.keys.producer_acquire(work.number);
      loader.fill(shared.keys.full.at(work.number), 2 * sizeof(shared.q), load_keys, ragged, usable, shared.q,
                  shared.k);
    }
  });
}

// Adds to `sums` this lane's share of the products of two slabs, for the eight channels of its vector.
template <int ROWS>
DEVICE void add_products(float (&sums)[8], Slab<ROWS>& a, Slab<ROWS>& b) {
  NO_UNROLL for (int row = lane() / 8; row < ROWS; row += 4) {
    const Vector x = a.at(row, lane() % 8), y = b.at(row, lane() % 8);
    UNROLL for (int i = 0; i < 4; ++i) {
      sums[2 * i] += as_float(x.words[i] << 16) * as_float(y.words[i] << 16);
      sums[2 * i + 1] += as_float(x.words[i] & 0xffff0000) * as_float(y.words[i] & 0xffff0000);
    }
  }
}

DEVICE void sum_tokens(const Arguments& args, Shared& shared, const GradientTile& work, VSlice v_slice, int iter) {
  Stage& stage = shared.stages[iter % STAGES];
  float terms[8] = {}, by_decay = 0;
  for (int i = 0; i < SavedState::SLABS; ++i) add_products(terms, stage.state.slabs[i], stage.d_state.slabs[i]);
  UNROLL for (float term : terms)
    by_decay += term;
  const Gates& gates = shared.gates[iter % STAGES];
  by_decay = warp_sum(by_decay) * fast_exp2(gates.of_half(0) + gates.of_half(1));

  const Sums& sums = shared.sums[iter % STAGES];
  TokenGradients& tokens =
      args.token_sums[(i64(work.tile_id) * args.states.v_slices + v_slice.number) * KEY_SLICES + key_slice(args)];
  shared.summed.wait(iter);
  UNROLL for (int token = lane(); token < CHUNK; token += 32) {
    const float beta = gates.beta[token], carried = sums.through_state[1][token];
    const float pairs = sums.through_pairs[0][token] - beta * sums.through_pairs[1][token];
    // The whole chunk's decay is 2^G of its last token.
    tokens.running[token] = sums.through_state[0][token] + args.scale * pairs + (token == CHUNK - 1 ? by_decay : 0);
    tokens.carried[token] = beta * carried;
    tokens.beta[token] = carried + args.scale * (sums.through_pairs[1][token] + sums.own[token]);
  }
}

DEVICE void sum_skip(const Arguments& args, Shared& shared, const GradientTile& work, VSlice v_slice, int iter) {
  float terms[8] = {};
  add_products(terms, shared.stages[iter % STAGES].v.slabs[0], shared.stages[iter % STAGES].d_out.slabs[0]);
  const int value = v_slice.first_value + 8 * lane();
  float* sums =
      args.skip_sums + (i64(work.tile_id) * args.params.heads + v_slice.head) * args.params.value_size + value;
  UNROLL for (int i = 0; i < 8; ++i) {
    terms[i] += shuffle_xor(terms[i], 8);
    terms[i] += shuffle_xor(terms[i], 16);
    if (lane() < 8 && value < args.params.value_size) sums[i] = terms[i];
  }
}

// `own` tokens are the keys if BY_KEY, and else the queries. They lie in two blocks of 64.
template <bool BY_KEY>
struct Consumer {
  const Arguments& args;
  Shared& shared;
  const Tile<CHUNK, KEYS>& own = BY_KEY ? shared.k : shared.q;
  const Tile<CHUNK, KEYS>& other = BY_KEY ? shared.q : shared.k;
  Accumulator<KEYS> gradients[2];

  DEVICE void find_products() const {
    UNROLL for (int index = BY_KEY ? 2 : 0; index < (BY_KEY ? 3 : 2); ++index) {
      Accumulator<64> products;
      gemm<KEYS>(products, OVERWRITE, k_major(shared.q, (index + 1) / 2 * 64), k_major(shared.k, index / 2 * 64));
      gemm_wait<0>(products);
      store(&shared.products[index], to_fragments<BF16>(products));
    }
    named_barrier_sync(OWN_BARRIERS, 2 * WARPGROUP);
  }

  // Adds a block's gradient through the state. `dots` gets that gradient's products with the block's own rows, before
  // `factors`. They are found along the values, which needs fewer registers.
  DEVICE void through_state(int block, const Stage& stage, const float (&factors)[2], float (&dots)[2]) {
    const SavedState& state = BY_KEY ? stage.d_state : stage.state;
    Accumulator<VALUES> read;
    gemm<KEYS>(read, OVERWRITE, k_major(own, 64 * block), k_major(state));
    const auto values = load_rows<BF16>(BY_KEY ? stage.v : stage.d_out, 64 * block);
    auto scaled = fragments<BF16, VALUES>([&](int pair) { return values[pair] * factors[pair % 2]; });
    gemm(gradients[block], ADD, scaled, mn_major(state));
    gemm_wait<1>(read);
    UNROLL for (int pair = 0; pair < 16; ++pair)
      add_dot(dots[pair % 2], read[pair], values[pair]);
  }

  // Adds a block's gradient through its pairs with the block `met`. `factors` are the rows' own, which `dots` and
  // `diagonals` lack.
  DEVICE void through_pairs(int block, int met, const Stage& stage, const Gates& gates, const float (&factors)[2],
                            float (&dots)[2], float (&diagonals)[2]) {
    Accumulator<64> d_pairs;
    gemm<VALUES>(d_pairs, OVERWRITE, k_major(BY_KEY ? stage.v : stage.d_out, 64 * block),
                 k_major(BY_KEY ? stage.d_out : stage.v, 64 * met));
    const float running[2] = {gates.log_decay[64 * block + own_row(0)], gates.log_decay[64 * block + own_row(1)]};
    // Between two blocks, a decay is a row's factor times a column's, which meet where the first block ends. Neither
    // exceeds 1, and a thread's two rows share the column's.
    const float middle = gates.of_half(0);
    float to_middle[2], apart[2] = {};
    UNROLL for (int lower = 0; lower < 2; ++lower)
      to_middle[lower] = fast_exp2(BY_KEY ? middle - running[lower] : running[lower]);
    const Depth depth;
    gemm_wait<0>(d_pairs, gradients[block]);
    const auto weigh = [&](int lower, int below, float d_pair, float log_decay, float beta, float product) {
      if (block != met) {
        const float x = d_pair * (fast_exp2(BY_KEY ? log_decay : middle - log_decay) * (BY_KEY ? 1 : beta));
        apart[lower] += x * product;
        return x * (factors[lower] * to_middle[lower]);
      }
      const int distance = BY_KEY ? -below : below;  // from the key to the query
      const float decay = fast_exp2(BY_KEY ? log_decay - running[lower] : running[lower] - log_decay);
      const float x = distance >= 0 ? d_pair * decay * (BY_KEY ? 1 : beta) : 0;
      if (distance != 0) dots[lower] += x * product;
      if (distance == 0 && BY_KEY) diagonals[lower] += x * product;
      return x * factors[lower];
    };
    Fragments<BF16, 16> products;  // a few at a time, as registers are short
    auto weighted = fragments<BF16, 64>([&](int pair) {
      if (pair % 4 == 0) ldmatrix<BY_KEY>(products.x, matrix_row<BY_KEY>(&shared.products[block + met], pair / 4));
      const Pair g = at_columns(gates.log_decay + 64 * met, pair), beta = at_columns(gates.beta + 64 * met, pair);
      return Pair{weigh(pair % 2, depth[pair], d_pairs[pair].x, g.x, beta.x, products[pair % 4].x),
                  weigh(pair % 2, depth[pair] - 1, d_pairs[pair].y, g.y, beta.y, products[pair % 4].y)};
    });
    gemm(gradients[block], ADD, weighted, mn_major(other).from_term(64 * met));
    UNROLL for (int lower = 0; lower < 2 && block != met; ++lower)
      dots[lower] += apart[lower] * to_middle[lower];
  }

  DEVICE void take_v_slice(int iter) {
    const Stage& stage = shared.stages[u32(iter) % STAGES];
    const Gates& gates = shared.gates[u32(iter) % STAGES];
    Sums& sums = shared.sums[u32(iter) % STAGES];
    shared.v_slices.full.wait(iter);
    UNROLL for (int block = 0; block < 2; ++block) {
      float edge[2], by_state[2], by_pairs[2];
      UNROLL for (int lower = 0; lower < 2; ++lower) {
        const int token = 64 * block + own_row(lower);
        const float beta = BY_KEY ? gates.beta[token] : 1;
        edge[lower] = BY_KEY ? fast_exp2(gates.of_half(block) - gates.log_decay[token] + (block ? 0 : gates.of_half(1)))
                             : args.scale * fast_exp2(gates.log_decay[token] + (block ? gates.of_half(0) : 0));
        by_state[lower] = beta * edge[lower];
        by_pairs[lower] = beta * args.scale;
      }
      float state_dots[2] = {}, pair_dots[2] = {}, diagonals[2] = {};
      through_state(block, stage, by_state, state_dots);
      UNROLL for (int lower = 0; lower < 2; ++lower)
        state_dots[lower] *= edge[lower];
      store_row_sums(sums.through_state[BY_KEY] + 64 * block, state_dots);
      UNROLL for (int met = BY_KEY ? block : 0; met <= (BY_KEY ? 1 : block); ++met) {
        through_pairs(block, met, stage, gates, by_pairs, pair_dots, diagonals);
      }
      store_row_sums(sums.through_pairs[BY_KEY] + 64 * block, pair_dots);
      if (BY_KEY) store_row_sums(sums.own + 64 * block, diagonals);
      gemm_wait<0>(gradients[block]);
    }
    shared.summed.arrive_warp(iter);
  }

  DEVICE void run() {
    each_work_tile(args, [&](const GradientTile& work) {
      gradients[0] = gradients[1] = {};
      shared.keys.full.wait(work.number);
      find_products();
      for (int iter = work.first_iter; iter < work.first_iter + args.members; ++iter) take_v_slice(iter);
      shared.keys.consumer_release(work.number);
      const int vectors = args.params.key_size / 8, shares = args.states.v_slices / args.members;
      UNROLL for (int block = 0; block < 2; ++block) {
        const i64 token = i64(work.chunk.batch) * args.params.length + work.chunk.start + 64 * block;
        Vector* first = (BY_KEY ? args.d_k : args.d_q) + (token * shares + work.work_group) * vectors;
        store_rows(first + KEYS / 8 * key_slice(args), i64(shares) * vectors, work.chunk.length - 64 * block,
                   args.params.key_size - KEYS * key_slice(args), to_fragments<BF16>(gradients[block]));
      }
    });
  }
};

DEVICE void produce(const Arguments& args, Shared& shared) {
  const int role = warp_uniform(warp());
  if (role == LOADS) return load_work_tiles(args, shared);
  if (role != SUMS_TOKENS && (role != SUMS_SKIP || !args.skip_sums)) return;
  each_work_tile(args, [&](const GradientTile& work) {
    NO_UNROLL for (int member = 0; member < args.members; ++member) {
      const int iter = work.first_iter + member;
      shared.v_slices.full.wait(iter);
      if (role == SUMS_TOKENS)
        sum_tokens(args, shared, work, work.v_slice(args, member), iter);
      else
        sum_skip(args, shared, work, work.v_slice(args, member), iter);
      shared.v_slices.consumer_release(iter);
    }
  });
}

KERNEL(seqmix_linear_gradients, Budget::THREADS, Shared, Arguments) {
  Shared& shared = shared_memory<Shared>();
  if (thread_index() == 0) {
    shared.keys.init(CONSUMER_WARPS);
    shared.v_slices.init(args.skip_sums ? 2 : 1);  // the warp that sums the tokens first waits for the consumers
    shared.summed.init(CONSUMER_WARPS);
    shared.landed.init(1);
    fence_async_proxy();
  }
  named_barrier_sync(BLOCK_BARRIER, Budget::THREADS);
  if (Budget::is_producer()) {
    Budget::become_producer();
    produce(args, shared);
  } else {
    Budget::become_consumer();
    if (warpgroup() == 0)
      Consumer<false>{args, shared}.run();
    else
      Consumer<true>{args, shared}.run();
  }
}
