// The shared memory of channel_gradients.cu, and its producer warpgroup, which moves all data.
//
// A block takes every `blocks`-th chunk. The value side is used up early, so the next chunk's loads overlap the rest.
// The keys and gates are needed to the end, so theirs come from L2 and overlap the next chunk's first products.
#pragma once
#include "channel_gates.cuh"

// See kernels.py.
struct Arguments {
  FIELDS_OF_Arguments;
};

struct Chunk {
  Position at;  // in a tensor of value heads
  int rows;
  int entry;  // in scratch memory

  Chunk() = default;
  DEVICE Chunk(const StatePass& state_pass, int entry) : entry(entry) {
    const Segment segment = state_pass.params.chunk(entry / state_pass.params.heads);
    at = {segment.batch, segment.start, entry % state_pass.params.heads, 0};
    rows = segment.length;
  }
  DEVICE Position keys(const StatePass& state_pass) const {
    return {at.batch, at.token, at.head / state_pass.params.group, 0};
  }
};

// dP or dL below the diagonal, with its rows' norms, and W X transposed.
enum Own { D_PAIRS, CARRIED };
// Sums over channels, for each token.
enum ChannelSum { Q_D_Q, K_D_K, K_D_W };

struct Barriers {
  MBarriers<1> chunk_found;
  MBarriers<1> values_loaded;  // dO, dV, both states and E
  MBarriers<1> keys_loaded;    // q, k and the gates. The last chunk's results have left by then too.
  MBarriers<1> values_free, v_new_free;
  MBarriers<1> keys_stored, gates_stored;  // their gradients

  DEVICE void init() {
    chunk_found.init(1);
    values_loaded.init(2);
    keys_loaded.init(3);
    values_free.init(1);
    v_new_free.init(1);
    keys_stored.init(STATE_WARPS);
    gates_stored.init(STATE_WARPS);
  }
};

struct Shared {
  Box keys[2][2];  // [q, k][wg]. dQ and dK take their place on the way out.
  Box gates[2][2];
  Box gradients[2][2];  // [dO, dV][half of the values]
  Box v_new[2];         // E transposed, and later one level of dP and dL
  union {
    SavedState state;
    EightColumns running[2][CHUNK / 8];  // G, for which the levels have no registers
  };
  SavedState d_state;
  Box own[2][2];  // [wg][D_PAIRS, CARRIED]. The gates' gradients take their place on the way out.
  Factors factors[2];
  GateParameters parameters;
  Chunk chunks[2];               // with no rows when none is left
  float d_whole[KEY_SIZE];       // the gates' gradient through the whole chunk's decay
  float diagonals[2][CHUNK];     // of dP with its row's norm, and of dV E^T
  float warp_sums[3][8][CHUNK];  // for each `ChannelSum`
  float along_keys[2][CHUNK];    // the multiples of q and k in their gradients
  AllRows<1> whole_d_pairs[2];
  float d_pair_scales[2];
  Steepness steepness;
  Barriers barriers;
};

DEVICE void store_key_gradients(const Arguments& args, Shared& shared, const Chunk& chunk, int wg, int rows) {
  const Position at = {chunk.at.batch, chunk.at.token, chunk.at.head, 64 * wg};
  args.d_q.store(at, shared.keys[0][wg], rows);
  args.d_k.store(at, shared.keys[1][wg], rows);
}

// One thread for each role.
struct Producer {
  const Arguments& args;
  Shared& shared;
  enum Role { MOVES_KEYS, LOADS_VALUES };  // only a warpgroup's leader can `Tensor::store`

  DEVICE void run() const {
    const int role = warp_uniform(warp());
    if (role == MOVES_KEYS && lane() == 0) move_keys();
    if (role == LOADS_VALUES && lane() == 0) load_values();
  }

 private:
  // The first chunk with rows from `entry` on.
  DEVICE Chunk find_chunk(int entry) const {
    Chunk chunk = {};
    for (; entry < args.entries && (chunk = Chunk(args.common.state_pass, entry)).rows == 0;) entry += args.blocks;
    return chunk;
  }

  DEVICE void load_values() const {
    const StatePass& state_pass = args.common.state_pass;
    Barriers& barriers = shared.barriers;
    NO_UNROLL for (int iter = 0, entry = block_index();; ++iter) {
      const Chunk chunk = find_chunk(entry);
      entry = chunk.entry + args.blocks;
      if (iter > 0) barriers.values_free.wait(iter - 1);
      shared.chunks[iter & 1] = chunk;
      barriers.chunk_found.arrive(iter);
      if (chunk.rows == 0) return;
      const u32 mbarrier =
          barriers.values_loaded.expect_tx(iter, 2 * sizeof(SavedState) + sizeof(Factors) + sizeof(shared.gradients));
      bulk_load(address_of(&shared.state), state_pass.states + chunk.entry, sizeof(SavedState), mbarrier);
      bulk_load(address_of(&shared.d_state), args.d_states + chunk.entry, sizeof(SavedState), mbarrier);
      bulk_load(address_of(&shared.factors[iter & 1]), state_pass.factors + chunk.entry, sizeof(Factors), mbarrier);
      args.d_out.load<2>(shared.gradients[0], chunk.at, mbarrier);
      args.d_v.load<2>(shared.gradients[1], chunk.at, mbarrier);

      if (iter > 0) barriers.v_new_free.wait(iter - 1);
      bulk_load(address_of(shared.v_new), args.common.v_new + 2 * i64(chunk.entry), sizeof(shared.v_new),
                barriers.values_loaded.expect_tx(iter, sizeof(shared.v_new)));
      GateTile(args.common).prefetch(args.gates, chunk.at);
      args.q.prefetch<2>(chunk.keys(state_pass));
      args.k.prefetch<2>(chunk.keys(state_pass));
    }
  }

  DEVICE void load_gates(const Chunk& chunk, int iter) const {
    const GateTile tile(args.common);
    const u32 parameter_bytes = args.common.parameters ? sizeof(GateParameters) : 0;
    const u32 mbarrier = shared.barriers.keys_loaded.expect_tx(iter, tile.bytes() + parameter_bytes);
    tile.fetch(args.gates, shared.gates, chunk.at, mbarrier);
    if (parameter_bytes)
      bulk_load(address_of(&shared.parameters), args.common.parameters + chunk.at.head, parameter_bytes, mbarrier);
  }

  // Each iteration stores the last chunk's results, unless that is short and the consumers have, and loads its own.
  DEVICE void move_keys() const {
    const StatePass& state_pass = args.common.state_pass;
    const GateTile tile(args.common);
    Barriers& barriers = shared.barriers;
    NO_UNROLL for (int iter = 0;; ++iter) {
      const Chunk &last = shared.chunks[~iter & 1], &chunk = shared.chunks[iter & 1];
      if (iter > 0) barriers.keys_stored.wait(iter - 1);
      const bool stores = iter > 0 && last.rows >= CHUNK;
      NO_UNROLL for (int wg = 0; wg < 2 && stores; ++wg)
        store_key_gradients(args, shared, last, wg, CHUNK);
      tma_store_commit();
      tma_store_wait<0>();
      barriers.chunk_found.wait(iter);
      if (chunk.rows > 0) {
        const u32 mbarrier = barriers.keys_loaded.expect_tx(iter, sizeof(shared.keys));
        args.q.load<2>(shared.keys[0], chunk.keys(state_pass), mbarrier);
        args.k.load<2>(shared.keys[1], chunk.keys(state_pass), mbarrier);
      }

      if (iter > 0) barriers.gates_stored.wait(iter - 1);
      if (chunk.rows > 0) load_gates(chunk, iter);
      NO_UNROLL for (int wg = 0; wg < 2 && stores; ++wg)
        tile.send(args.d_gates, shared.own[wg], last.at, wg, CHUNK);
      tma_store_commit();
      tma_store_wait<0>();
      if (chunk.rows == 0) return;
      barriers.keys_loaded.arrive(iter);
    }
  }
};
