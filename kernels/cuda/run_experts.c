/* run_experts.c: adds the operations of a mixture of experts to the run. */
#include <assert.h>

#include "kernels/cuda/backend_state.h"

void cuda_op_normalise(struct backend *backend, const struct normalise_op *op)
{
    cuda_normalise(&cuda_of(backend)->queue, op);
}

void cuda_op_route(struct backend *backend, const struct route_op *op)
{
    cuda_route(&cuda_of(backend)->queue, op);
}

void cuda_op_group_routes(struct backend *backend, struct buffer *routes, uint32_t count,
                          uint32_t expert_count)
{
    struct cuda_backend *cuda = cuda_of(backend);
    assert(count <= cuda->limits.routes && expert_count <= cuda->limits.experts);
    cuda->groups.count = count;
    cuda->groups.expert_count = expert_count;
    cuda_group_routes(&cuda->queue, routes, &cuda->groups);
}

/* The weights' addresses go in the run's tables, so a graph outlasts the experts that it met. */
void cuda_op_expert_matmul(struct backend *backend, const struct expert_matmul_op *op)
{
    struct cuda_backend *cuda = cuda_of(backend);
    const uint32_t expert_count = cuda->groups.expert_count;
    const enum expert_matrix first = op->expanding ? EXPERT_GATE : EXPERT_DOWN;
    const uint32_t sides = op->expanding ? 2 : 1;
    const uint32_t words = sides * expert_count * TABLE_ADDRESS_WORDS;
    if (cuda->groups.count == 0)
        return;
    const char *addresses[2 * MAX_EXPERTS];
    const uint32_t *places[2 * MAX_EXPERTS];
    struct cuda_experts experts = {.groups = &cuda->groups};
    bool ordered = false;
    for (uint32_t i = 0; i < expert_count; i++) {
        const struct matrix *matrices = op->experts[i].matrices + first;
        for (uint32_t side = 0; side < sides; side++) {
            addresses[side * expert_count + i] = cuda_address(matrices[side].buffer);
            places[side * expert_count + i] = cuda_column_places(matrices[side].buffer);
            ordered |= places[side * expert_count + i] != NULL;
        }
        if (matrices->buffer == NULL)
            continue;
        if (experts.present_count++ == 0)
            experts.matrices = matrices;
        experts.orders_differ |= !cuda_orders_agree(matrices[0].buffer, matrices[sides - 1].buffer);
    }
    assert(experts.present_count > 0);
    struct table_size size = tables_size_of_words(words);
    size.words *= ordered ? 2 : 1;
    if (!cuda_make_room(cuda, size))
        return;
    experts.addresses = (const char *const *)tables_add_words(&cuda->tables, addresses, words);
    if (ordered)
        experts.places = (const uint32_t *const *)tables_add_words(&cuda->tables, places, words);
    cuda_expert_matmul(&cuda->queue, op, &experts, cuda->scratch, cuda->scratch_bytes);
}

void cuda_op_combine(struct backend *backend, const struct combine_op *op)
{
    cuda_combine(&cuda_of(backend)->queue, op);
}
