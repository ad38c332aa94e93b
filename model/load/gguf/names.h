/* names.h: what GGUF calls each model family and its tensors, for readers and writers. */
#pragma once

#include "model/load/family.h"
#include "model/matrix_role.h"

#define GGUF_ROPE_DIVISORS "rope_freqs.weight"

struct gguf_architecture {
    const char *name; /* As general.architecture, and before each of its keys. */
    const struct family *family;
    /* Within each query and key head of size d, row s * d / 2 + j is stored as row 2 * j + s, and
     * so are the biases. Latent attention's rotated rows are always in that order. */
    bool interleaves_heads;
};

/* Three families share "llama": this gives Llama's. STATUS_UNSUPPORTED lists the known ones. */
enum status gguf_architecture_find(const char *name, const struct gguf_architecture **out,
                                   struct error *err);
const struct gguf_architecture *gguf_architecture_of(const struct family *family);

/* The family with GGUF's tensor names in place of its own. No matrix is stored transposed. */
struct family gguf_family(const struct family *family);

struct gguf_tensor_name {
    char text[48];
};

/* The name under which converters store a matrix unless told to fuse it with others; GPT-2's query,
 * key and value are always fused. Routed experts are stacked, as [experts, rows, columns], and
 * latent attention's key and value matrices as [heads, rows, columns]. */
struct gguf_tensor_name gguf_matrix_name(const struct family *family,
                                         const struct model_description *model,
                                         enum matrix_role role, uint32_t layer);
