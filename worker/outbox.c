/* outbox.c: queues engine events and encodes them. */
#include "worker/outbox.h"

#include <stdlib.h>
#include <string.h>

#include "base/macros.h"
#include "worker/messages.h"

struct entry {
    uint64_t handle;
    uint32_t epoch;
    struct engine_event event;
    char *error_message;
};

/* An output, and the arrays that it points to. */
struct wire_output {
    Shoal__Internal__RequestOutput message;
    uint32_t top_ids[SAMPLING_MAX_TOP_LOGPROBS];
    float top_logprobs[SAMPLING_MAX_TOP_LOGPROBS];
};

static size_t unsent_count(const struct outbox *outbox)
{
    return outbox->entries.size / sizeof(struct entry) - outbox->sent;
}

static struct entry *unsent(const struct outbox *outbox, size_t index)
{
    return (struct entry *)outbox->entries.data + outbox->sent + index;
}

enum status outbox_add(struct outbox *outbox, uint64_t handle, uint32_t epoch,
                       const struct engine_event *event, struct error *err)
{
    if (unsent_count(outbox) >= OUTBOX_MAX_OUTPUTS)
        return error_set(err, STATUS_EXHAUSTED, "the coordinator has left %d outputs unread",
                         OUTBOX_MAX_OUTPUTS);
    struct entry entry = {handle, epoch, *event, NULL};
    if (event->finish == ENGINE_FINISH_ERROR) {
        entry.error_message = strdup(event->message);
        if (entry.error_message == NULL)
            return error_no_memory(err);
    }
    if (!bytes_append(&outbox->entries, &entry, sizeof entry)) {
        free(entry.error_message);
        return error_no_memory(err);
    }
    return STATUS_OK;
}

bool outbox_empty(const struct outbox *outbox)
{
    return unsent_count(outbox) == 0;
}

static void write_output(struct entry *entry, struct wire_output *wire)
{
    static const Shoal__Internal__Finish finishes[] = {
        [ENGINE_FINISH_NONE] = SHOAL__INTERNAL__FINISH__FINISH_NONE,
        [ENGINE_FINISH_STOP] = SHOAL__INTERNAL__FINISH__FINISH_STOP,
        [ENGINE_FINISH_LENGTH] = SHOAL__INTERNAL__FINISH__FINISH_LENGTH,
        [ENGINE_FINISH_ERROR] = SHOAL__INTERNAL__FINISH__FINISH_ERROR,
    };
    struct engine_event *event = &entry->event;
    Shoal__Internal__RequestOutput *output = &wire->message;
    shoal__internal__request_output__init(output);
    output->handle = entry->handle;
    output->epoch = entry->epoch;
    output->finish = finishes[event->finish];
    if (event->finish == ENGINE_FINISH_ERROR) {
        output->error_status = event->status;
        output->error_message = wire_string(entry->error_message);
        return;
    }
    output->position = event->position;
    output->token_id = event->token;
    output->cached_tokens = event->cached_tokens;
    if (event->has_digest)
        output->digest = (ProtobufCBinaryData){sizeof event->digest.bytes, event->digest.bytes};
    if (!event->has_logprobs)
        return;
    output->logprob = event->logprobs.chosen;
    output->n_top_ids = output->n_top_logprobs = event->logprobs.top_count;
    output->top_ids = wire->top_ids;
    output->top_logprobs = wire->top_logprobs;
    for (uint32_t i = 0; i < event->logprobs.top_count; i++) {
        wire->top_ids[i] = event->logprobs.top[i].token;
        wire->top_logprobs[i] = event->logprobs.top[i].logprob;
    }
}

static void drop_oldest(struct outbox *outbox, size_t count)
{
    for (size_t i = 0; i < count; i++)
        free(unsent(outbox, i)->error_message);
    outbox->sent += count;
    size_t left = unsent_count(outbox);
    if (outbox->sent == 0 || outbox->sent < left)
        return;
    memmove(outbox->entries.data, unsent(outbox, 0), left * sizeof(struct entry));
    outbox->entries.size = left * sizeof(struct entry);
    outbox->sent = 0;
}

enum status outbox_send(struct outbox *outbox, struct rpc_call *call,
                        const struct engine_stats *stats, struct error *err)
{
    Shoal__Internal__Load load = message_load(stats);
    Shoal__Internal__WorkerMessage message = SHOAL__INTERNAL__WORKER_MESSAGE__INIT;
    message.load = &load;
    size_t count = MIN_OF(unsent_count(outbox), (size_t)OUTBOX_OUTPUTS_PER_MESSAGE);
    if (count > 0) {
        if (!bytes_reserve(&outbox->scratch, count * (sizeof(struct wire_output) + sizeof(void *))))
            return error_no_memory(err);
        struct wire_output *wires = (struct wire_output *)outbox->scratch.data;
        message.outputs = (Shoal__Internal__RequestOutput **)(wires + count);
        message.n_outputs = count;
        for (size_t i = 0; i < count; i++) {
            write_output(unsent(outbox, i), &wires[i]);
            message.outputs[i] = &wires[i].message;
        }
    }
    rpc_call_send(call, &message.base);
    drop_oldest(outbox, count);
    return STATUS_OK;
}

void outbox_free(struct outbox *outbox)
{
    drop_oldest(outbox, unsent_count(outbox));
    bytes_free(&outbox->entries);
    bytes_free(&outbox->scratch);
}
