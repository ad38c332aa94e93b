/* backend.c: what every backend shares. */
#include "kernels/backend.h"

#include "base/macros.h"

size_t kv_head_bytes(uint32_t head_dim)
{
    /* Values are padded to whole blocks of columns; keys are not. */
    size_t elements = (size_t)head_dim + ROUND_UP((size_t)head_dim, BLOCK_COLUMNS);
    return elements * KV_BLOCK_TOKENS * sizeof(uint16_t);
}

void backend_destroy(struct backend *backend)
{
    if (backend != NULL)
        backend->ops->destroy(backend);
}
