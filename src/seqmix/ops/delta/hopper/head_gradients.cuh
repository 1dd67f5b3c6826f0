// The sums for each token in head_backward.cu, and the gradients of the gates, beta and the norms that come from them.
#pragma once
#include "chunk.cuh"

struct TokenGradients {
  float running[CHUNK];  // of G, where it scales what the token reads and its pairs
  float carried[CHUNK];  // of G_C - G, where it scales what the token writes to the leaving state
  float beta[CHUNK];
};

// A sum along each row of both warpgroups' tiles. Each thread stores its share, and the reader adds the eight. Shuffles
// would each wait behind the other warpgroup's GEMM.
struct RowSums {
  Quad shares[2][CHUNK];

  DEVICE void store(int wg, const float (&rows)[2]) {
    UNROLL for (int i = 0; i < 2; ++i)
      reinterpret_cast<float*>(&shares[wg][own_row(i)])[lane() % 4] = rows[i];
  }
  DEVICE float operator[](int row) const { return total(shares[0][row]) + total(shares[1][row]); }

 private:
  DEVICE static float total(Quad x) { return x.a + x.b + (x.c + x.d); }
};

struct Sums {
  RowSums reading;              // q . dQ + k . dK through S, and the rows of dP P and dL L off the diagonal
  RowSums writing;              // k . (E D^T)
  RowSums q_radial, k_radial;   // q . dQ and k . dK
  float columns[2 * 4][CHUNK];  // of dP P and dL L off the diagonal, for each warp, without the column's `writing`
  float own[2][CHUNK];          // the diagonals of (dO E^T) (Q K^T) and of dV E^T
  float decay[2 * WARPGROUP];   // of D S
};

DEVICE void sum_radial(RowSums& sums, int wg, const Accumulator<64>& gradient, const Fragments<FORMAT, 64>& x) {
  float rows[2] = {};
  UNROLL for (int pair = 0; pair < 16; ++pair)
    add_dot(rows[pair % 2], gradient[pair], x[pair]);
  sums.store(wg, rows);
}

// Removes the part of a gradient that would only change the row's norm.
DEVICE Fragments<FORMAT, 64> tangential(const StatePass& state_pass, const Accumulator<64>& gradient,
                                        const Fragments<FORMAT, 64>& x, const RowSums& radial, const float* norms,
                                        float scale) {
  float along_x[2];
  UNROLL for (int i = 0; i < 2; ++i) {
    const float norm = scale == 0 || !state_pass.normalize ? 0 : norms[own_row(i)] * fast_rcp(scale);
    along_x[i] = radial[own_row(i)] * norm * norm;
  }
  return fragments<FORMAT, 64>([&](int pair) { return gradient[pair] - x[pair] * along_x[pair % 2]; });
}

// A CTA group adds whole boxes, so the rows past a sequence's end must hold what changes no bit of the next one's.
DEVICE void neutralize_tail(Box& box, int rows) {
  constexpr u32 MINUS_ZEROS = 0x80008000;
  each_vector([&](u32 row, u32 vector) {
    if (int(row) >= rows) box.at(row, vector) = {MINUS_ZEROS, MINUS_ZEROS, MINUS_ZEROS, MINUS_ZEROS};
  });
}

// By two warps, with a thread for each token.
DEVICE void store_token_gradients(const Sums& sums, const Factors& factors, TokenGradients& tokens) {
  const int token = thread_index() % CHUNK;
  float columns = 0, by_decay = 0;
  UNROLL for (int i = 0; i < 8; ++i) {
    columns += sums.columns[i][token];
    by_decay += sums.decay[32 * i + lane()];
  }
  by_decay = warp_sum(by_decay);
  const float beta = factors.beta[token], k_norm = factors.k_norm[token];
  const float until_end = fast_exp2(factors.log_decay[CHUNK - 1] - factors.log_decay[token]);
  const float carried = sums.writing[token] * k_norm * until_end;
  const float own_score = sums.own[0][token] * factors.q_norm[token] * k_norm;
  tokens.carried[token] = beta * carried;
  tokens.beta[token] = beta > CLEAR_BETA ? sums.own[1][token] * fast_rcp(beta) : columns * k_norm + own_score + carried;
  // The whole chunk's decay is 2^G of its last token.
  const float running = sums.reading[token] - factors.writing[token] * columns;
  tokens.running[token] = token == CHUNK - 1 ? running + by_decay * factors.decay() : running;
}
