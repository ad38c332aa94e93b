/* cache_sweep.h: keeps the cache folder within its limits. */
#pragma once

#include <stdint.h>

#define CACHE_PACKS_FOLDER "packs"
#define CACHE_DIGESTS_FOLDER "digests"
#define CACHE_PACK_ENDING ".pack"

/* Removes dead builders' drafts and long-unused digests, then the least recently used packs until
 * one of needed_bytes fits both limit_bytes (0 for a quarter of the file system) and the disk.
 * Packs in use stay, and so does every file of another name. Hold the builders' lock. */
void cache_sweep(const char *cache_dir, uint64_t needed_bytes, uint64_t limit_bytes);
