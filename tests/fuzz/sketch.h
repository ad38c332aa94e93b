/* sketch.h: turns a sketch of a safetensors file, as targets.h describes it, into the file. */
#pragma once

#include <stdbool.h>

#include "base/bytes.h"
#include "input.h"

/* False if it is no sketch, or is of over 1 MiB. The caller frees *file either way. */
bool sketch_expand(struct input sketch, struct bytes *file);
