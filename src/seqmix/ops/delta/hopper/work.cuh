// The sizes and the units of work of all the delta rule's Hopper kernels.
#pragma once
#include "pipeline.cuh"

constexpr int CHUNK = 64, SIZE = 128;
constexpr float NORM_EPSILON = 1e-6f;

// A piece of a sequence, as `plan_work` writes it. `unit` numbers the pieces, and `slot` their chunks.
struct Work { int batch, start, length, slot, unit, sequence, opens, closes; };

// For the kernels of two warpgroups.
DEVICE void sync_block() { sync_threads(0, 2 * WARPGROUP); }
DEVICE void publish() { fence_shared_writes(), sync_block(); }
