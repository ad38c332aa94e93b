/* messages.h: fields that several of a worker's messages share. */
#pragma once

#include "engine/request.h"
#include "proto/shoal/internal/worker.pb-c.h"
#include "proto/wire.h"

static inline Shoal__Internal__Load message_load(const struct engine_stats *stats)
{
    Shoal__Internal__Load load = SHOAL__INTERNAL__LOAD__INIT;
    load.running_requests = stats->running;
    load.waiting_requests = stats->waiting;
    load.kv_blocks_used = stats->blocks_used;
    load.kv_blocks_cached = stats->blocks_cached;
    load.generated_tokens = stats->generated_tokens;
    load.preemptions = stats->preemptions;
    return load;
}
