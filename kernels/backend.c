/* backend.c: what every backend shares. */
#include "kernels/backend.h"

#include "base/macros.h"

struct backend_limits backend_limits_union(const struct backend_limits *a,
                                           const struct backend_limits *b)
{
    return (struct backend_limits){
        .rows = MAX_OF(a->rows, b->rows),
        .columns = MAX_OF(a->columns, b->columns),
        .query_heads = MAX_OF(a->query_heads, b->query_heads),
        .sample_rows = MAX_OF(a->sample_rows, b->sample_rows),
        .vocab_size = MAX_OF(a->vocab_size, b->vocab_size),
        .batch_blocks = MAX_OF(a->batch_blocks, b->batch_blocks),
        .experts = MAX_OF(a->experts, b->experts),
        .routes = MAX_OF(a->routes, b->routes),
        .latent_columns = MAX_OF(a->latent_columns, b->latent_columns),
    };
}

void backend_destroy(struct backend *backend)
{
    if (backend != NULL)
        backend->ops->destroy(backend);
}
