// The factors, P and T of every chunk, in parallel and ahead of the state passes. That pays where time is split, as two
// passes would otherwise each find them. A block takes one chunk of one key head, and its value heads share the
// products.
#include "head_squares.cuh"

// See kernels.py.
struct Arguments {
  FIELDS_OF_Arguments;
};

static_assert(!SCALED, "P has nowhere to keep a scale");

struct Shared {
  Box q[2], k[2];  // P and T take the place of q, and -L that of k
  Factors factors[2];
  MBarriers<1> keys_loaded;
  MBarriers<2> gates_loaded;
  AllRows<1> whole_scores;
};

KERNEL(seqmix_delta_head_prepare, WARPGROUP, Shared, Arguments) {
  Shared& shared = shared_memory<Shared>();
  const StatePass& state_pass = args.state_pass;
  const int group = state_pass.params.group, key_heads = state_pass.params.heads / group;
  const Segment chunk = state_pass.params.chunk(block_index() / key_heads);
  if (chunk.length == 0) return;
  const i64 first_entry = i64(block_index()) * group;
  const auto load_gates = [&](int member) {
    bulk_load(address_of(&shared.factors[member & 1]), state_pass.factors + first_entry + member, GATE_BYTES,
              shared.gates_loaded.expect_tx(member, GATE_BYTES));
  };
  if (leads_warpgroup()) {
    shared.keys_loaded.init(1);
    shared.gates_loaded.init(1);
    fence_async_proxy();
    const Position at = {chunk.batch, chunk.start, block_index() % key_heads, 0};
    const u32 mbarrier = shared.keys_loaded.expect_tx(0, 4 * BOX_BYTES);
    args.k.load<2>(shared.k, at, mbarrier);
    args.q.load<2>(shared.q, at, mbarrier);
    load_gates(0);
  }
  sync_warpgroup();
  shared.keys_loaded.wait(0);
  clear_key_tails(shared.q, shared.k, chunk.length);
  Accumulator<CHUNK> qk, kk;
  const Norms norms(state_pass, shared.q, shared.k, qk, kk);
  gemm_wait<0>(qk);

  NO_UNROLL for (int member = 0; member < group; ++member) {
    Factors& factors = shared.factors[member & 1];
    shared.gates_loaded.wait(member);
    norms.fill(factors);
    if (leads_warpgroup()) tma_store_wait<0>();
    sync_warpgroup();
    if (leads_warpgroup() && member + 1 < group) load_gates(member + 1);
    find_squares(factors, qk, kk, shared.q[0], shared.q[1], shared.k[0], shared.whole_scores);
    sync_warpgroup();
    if (leads_warpgroup()) {
      bulk_store(args.scores + first_entry + member, address_of(&shared.q[0]), BOX_BYTES);
      bulk_store(state_pass.inverses + first_entry + member, address_of(&shared.q[1]), BOX_BYTES);
      keep_factors(state_pass.factors[first_entry + member], factors);
      tma_store_commit();
    }
  }
  if (leads_warpgroup()) tma_store_wait<0>();
}
