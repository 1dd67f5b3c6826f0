// Weighs together the partial results that split_keys.cuh describes, each a normalised O and an lse in base 2.
//
// A CTA stands for one piece, and the CTAs of a round's pieces share out its rows. A warp takes 128 channels of a row.
#include "split_keys.cuh"

// See gathering.py.
struct Arguments {
  FIELDS_OF_Arguments;
};

constexpr int WARPS = 32, RUNS = (V_SIZE + 127) / 128;

KERNEL(seqmix_attention_hopper_combine, 32 * WARPS, char, Arguments) {
  const Results& results = args.results;
  const Piece own = args.pieces[block_index()];
  if (own.count == 0) return;
  const auto partial_row = [&](int index, int row) {
    return piece_entry(block_index(), own.index, index, args.team) * results.piece_rows + row;
  };
  for (int unit = thread_index() / 32 * own.count + own.index; unit < own.work.rows * RUNS; unit += WARPS * own.count) {
    const int row = unit / RUNS, channel = unit % RUNS * 128 + 4 * lane();
    float highest = minus_infinity();
    for (int i = lane(); i < own.count; i += 32) highest = fmaxf(highest, results.partial_lse[partial_row(i, row)]);
    highest = warp_max(highest);
    if (highest == minus_infinity()) highest = 0;

    Quad sums = {};
    float whole = 0;
    UNROLL_BY(8) for (int i = 0; i < own.count; ++i) {
      const float weight = fast_exp2(results.partial_lse[partial_row(i, row)] - highest);
      const float* from = results.partials + i64(partial_row(i, row)) * V_SIZE + min(channel, V_SIZE - 4);
      const Quad x = *reinterpret_cast<const Quad*>(from);
      sums = {sums.a + weight * x.a, sums.b + weight * x.b, sums.c + weight * x.c, sums.d + weight * x.d};
      whole += weight;
    }
    const float factor = whole == 0 ? 0 : fast_rcp(whole);
    const auto query = results.query(own.work, row);
    const u64 low = pack<FORMAT>(sums.a * factor, sums.b * factor),
              high = pack<FORMAT>(sums.c * factor, sums.d * factor);
    if (channel < V_SIZE) reinterpret_cast<u64*>(results.out_row(own.work, query))[channel / 4] = high << 32 | low;
    if (channel == 0) *results.lse_of(own.work, query) = (highest + fast_log2(whole)) * (1 / LOG2_E);
  }
}
