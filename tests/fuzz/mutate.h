/* mutate.h: changes one value of an input and keeps it well formed, which flipping bytes seldom
 * does. Each returns the new size, or 0 if it found nothing to change. */
#pragma once

#include <stddef.h>
#include <stdint.h>

size_t mutate_json(char *data, size_t size, size_t max_size, uint64_t *random);
size_t mutate_gguf(char *data, size_t size, size_t max_size, uint64_t *random);
