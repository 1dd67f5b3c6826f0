// Finding a sequence's keys in a paged KV cache.
#pragma once
#include "pipeline.cuh"

// The page table and lengths of a KV cache: see softmax/hopper/__init__.py. A key's token is its position in its
// sequence's cache.
struct Cache {
  FIELDS_OF_Cache;

  // The number of keys, or -1 if the new ones do not fit.
  DEVICE int keys(int sequence, int queries) const {
    const i64 length = lengths[sequence];
    const int added = appended < 0 ? queries : appended;
    return length >= 0 && length <= capacity - added ? length + added : -1;
  }
  DEVICE int first_key(int sequence, int keys) const {
    return starts.data ? max(min(starts[sequence], i64(keys)), i64(0)) : 0;
  }
  // The page that holds a key, or -1 if there is none.
  DEVICE int page(int sequence, int key) const {
    const i64 number = pages.data ? pages[i64(sequence) * width + key / page_size] : sequence;
    return number >= 0 && number < count ? number : -1;
  }
  // A sequence that names no page at all is padding. A whole warp must call this.
  DEVICE bool is_padding(int sequence) const {
    bool names_page = false;
    NO_UNROLL for (int i = lane(); i < width; i += 32)
      names_page |= pages[i64(sequence) * width + i] >= 0;
    return !ballot(names_page);
  }
};
