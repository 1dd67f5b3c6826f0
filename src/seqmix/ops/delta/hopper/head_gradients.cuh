// The epilogue of each chunk in head_backward.cu.
#pragma once
#include "chunk.cuh"

struct TokenGradients {
  float running[CHUNK];  // of G, where it scales what the token reads and its pairs
  float carried[CHUNK];  // of G_C - G, where it scales what the token writes to the leaving state
  float beta[CHUNK];
};

// Partial sums per token, by warpgroup.
struct Sums {
  float pair_rows[2][CHUNK], pair_columns[2][4][CHUNK];  // of dP P or dL L, off the diagonal; the columns without beta
  float own[2][CHUNK];                                   // dP P without beta, or dV . E, on the diagonal
  float reading[2][CHUNK], writing[2][CHUNK];            // q . dQ + k . dK through S, and k . (E D^T)
  float q_radial[2][CHUNK], k_radial[2][CHUNK];          // q . dQ and k . dK
  float decay[2][4];                                     // of D S
};

DEVICE void sum_radial(float* sums, const Accumulator<64>& gradient, const Fragments<FORMAT, 64>& x) {
  float rows[2] = {};
  UNROLL for (int pair = 0; pair < 16; ++pair)
    add_dot(rows[pair % 2], gradient[pair], x[pair]);
  store_row_sums(sums, rows);
}

// Removes the part of a gradient that would only change the row's norm, and zeroes the rows past the end.
DEVICE void stage_gradient(const StatePass& state_pass, Box& box, const Accumulator<64>& gradient,
                           const Fragments<FORMAT, 64>& x, const float (&radial)[2][CHUNK], const float* norms,
                           float scale, int rows) {
  constexpr u32 MINUS_ZEROS = 0x80008000;  // adding them changes no bit
  float along_x[2];
  UNROLL for (int i = 0; i < 2; ++i) {
    const float norm = scale == 0 || !state_pass.normalize ? 0 : norms[own_row(i)] * fast_rcp(scale);
    along_x[i] = (radial[0][own_row(i)] + radial[1][own_row(i)]) * norm * norm;
  }
  auto result = fragments<FORMAT, 64>([&](int pair) { return gradient[pair] - x[pair] * along_x[pair % 2]; });
  UNROLL for (int pair = 0; pair < 16; ++pair)
    result.x[pair] = own_row(pair % 2) < rows ? result.x[pair] : MINUS_ZEROS;
  store(&box, result);
}

DEVICE void store_token_gradients(const Sums& sums, const Factors& factors, TokenGradients& tokens) {
  const int token = thread_index() % CHUNK;
  const auto both = [&](const float (&halves)[2][CHUNK]) { return halves[0][token] + halves[1][token]; };
  float columns = 0, by_decay = 0;
  UNROLL for (int i = 0; i < 8; ++i) {
    columns += sums.pair_columns[i / 4][i % 4][token];
    by_decay += sums.decay[i / 4][i % 4];
  }
  const float beta = factors.beta[token];
  const float until_end = fast_exp2(factors.log_decay[CHUNK - 1] - factors.log_decay[token]);
  const float carried = both(sums.writing) * factors.k_norm[token] * until_end;
  // The whole chunk's decay is 2^G of its last token.
  const float running = both(sums.reading) + both(sums.pair_rows) - beta * columns;
  tokens.running[token] = token == CHUNK - 1 ? running + by_decay * factors.decay() : running;
  tokens.carried[token] = beta * carried;
  tokens.beta[token] = beta > CLEAR_BETA ? sums.own[1][token] * fast_rcp(beta) : columns + sums.own[0][token] + carried;
}

// The blocks of a CTA group share q and k, and sum their gradients in global memory, in one order. The first stores
// each chunk's, and each of the others adds its own once the one before has. Only a warpgroup's leader waits or tells.
struct GradientSemaphore {
  const SchedulerParams& params;
  const StreamKScheduler& scheduler;
  const int wg;

  DEVICE int cta_rank() const { return scheduler.cta_rank; }
  DEVICE void acquire(int iter) const {
    if (warp_uniform(warp() == 0 && cta_rank() > 0))
      semaphore_wait_warp(&params.semaphores[scheduler.ticket - 1].chunks_done[wg], scheduler.chunks_before + iter + 1);
  }
  // Signals that the sums of `iters` iterations are done. It waits for their stores, so call it well after the last has
  // started.
  DEVICE void release(int iters) const {
    if (leads_warpgroup() && cta_rank() + 1 < params.cta_group_size) {
      tma_store_complete();
      semaphore_release(&params.semaphores[scheduler.ticket].chunks_done[wg], scheduler.chunks_before + iters);
    }
    sync_warp();
  }
  DEVICE void store(const Tensor& sums, Position at, Box& box, int rows) const {
    at.head = scheduler.work_group;
    at.channel = 64 * wg;
    if (warp_uniform(cta_rank()) == 0) return sums.store(at, box, rows);
    if (leads_warpgroup()) tma_reduce_add(sums.map, at, address_of(&box));
  }
};
