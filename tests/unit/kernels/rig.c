#include "rig.h"

#include "base/macros.h"
#include "base/random.h"
#include "support/suite.h"

static struct backend *backend;
static struct buffer *buffers[32];
static size_t buffer_count;
static uint64_t random_state;

struct backend *rig_start(uint32_t threads, struct backend_limits limits)
{
    struct error err = {0};
    assert_ok(backend_create_cpu(ISA_AUTO, threads, &backend, &err), err);
    assert_ok(backend->ops->reserve(backend, &limits, &err), err);
    return backend;
}

void rig_stop(void)
{
    while (buffer_count > 0)
        backend->ops->release(backend, buffers[--buffer_count]);
    backend_destroy(backend);
}

struct buffer *rig_buffer(size_t bytes)
{
    struct error err = {0};
    ck_assert_uint_lt(buffer_count, COUNT_OF(buffers));
    assert_ok(backend->ops->allocate(backend, bytes, &buffers[buffer_count], &err), err);
    return buffers[buffer_count++];
}

struct activations rig_random_rows(uint32_t rows, uint32_t columns, float amplitude)
{
    const uint32_t stride = ROUND_UP(columns, TILE_ROWS);
    struct activations values = {rig_buffer(sizeof(float) * rows * stride), stride};
    for (uint32_t row = 0; row < rows; row++)
        for (uint32_t column = 0; column < columns; column++)
            cpu_row(values, row)[column] = amplitude * random_signed(&random_state);
    return values;
}
