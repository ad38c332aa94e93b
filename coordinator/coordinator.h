/* coordinator.h: the one path that every request takes. Front ends only translate to it.
 * Its functions and callbacks belong to the loop's thread. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "base/error.h"
#include "coordinator/generation.h"
#include "coordinator/record.h"
#include "coordinator/served_model.h"
#include "coordinator/text_job.h"
#include "net/rpc.h"

enum {
    COORDINATOR_MAX_QUEUE = 1 << 16,
    COORDINATOR_MAX_TEXT_TOKENS = 1 << 20, /* In one call to tokenize or detokenize. */
};

struct coordinator; /* Opaque. */
struct request;     /* Opaque. */

struct coordinator_options {
    uint32_t max_queue;         /* Requests admitted beyond the worker's batch. */
    uint64_t reader_timeout_ms; /* How long output may wait for a reader that takes none. */
    /* It may not stop the coordinator, and is not called once that has stopped. */
    void (*readiness_changed)(void *context);
    void *context;
};

/* The caller ends *out with coordinator_stop(), runs the loop until it returns, and then calls
 * coordinator_destroy(). NULL is fine for both. */
enum status coordinator_create(struct rpc_runtime *runtime,
                               const struct coordinator_options *options, struct coordinator **out,
                               struct error *err);
void coordinator_stop(struct coordinator *coordinator); /* Requests fail with UNAVAILABLE. */
void coordinator_destroy(struct coordinator *coordinator);

/* Serves a model from the worker at the address, as soon as that answers. Call it once. The name,
 * tokenizer and config are borrowed until coordinator_destroy(). */
enum status coordinator_serve(struct coordinator *coordinator, const char *name,
                              const struct tokenizer *tokenizer, const struct model_config *config,
                              const char *worker_address, struct error *err);

/* Refuses new requests from now on; those admitted go on. */
void coordinator_drain(struct coordinator *coordinator);

/* STATUS_UNAVAILABLE, with the reason, unless new requests are being taken. */
enum status coordinator_check_ready(const struct coordinator *coordinator, struct error *err);

uint32_t coordinator_request_count(const struct coordinator *coordinator);

/* An empty name finds the only model. Fails with STATUS_NOT_FOUND, or as not ready. */
enum status coordinator_find_model(const struct coordinator *coordinator, struct client_text name,
                                   const struct served_model **out, struct error *err);

/* The front end's side of a request. A request is dead once `failed` is entered, or `chunk` with a
 * finish. No callback may call the functions here. */
struct reader {
    /* NULL for a reader that takes one chunk, at the end. After it says no, call request_resume()
     * when there is room. A chunk with a finish comes regardless. */
    bool (*has_room)(void *owner);
    /* Before any chunk, and maybe before coordinator_generate() returns. May be NULL. */
    void (*started)(void *owner, const struct served_model *model,
                    const struct request_record *record);
    /* Returns false if memory ran out, which also ends the request. */
    bool (*chunk)(void *owner, const struct served_model *model,
                  const struct request_record *record, const struct generation_chunk *chunk);
    void (*failed)(void *owner, const struct error *cause);
};

/* Checks and admits a request. reader is borrowed for its life. After a failure no callback runs:
 * STATUS_INVALID, STATUS_NOT_FOUND, STATUS_UNAVAILABLE, or STATUS_EXHAUSTED for a full queue. */
enum status coordinator_generate(struct coordinator *coordinator, const struct request_spec *spec,
                                 const struct reader *reader, void *owner, struct request **out,
                                 struct error *err);

void request_resume(struct request *request);

/* Stops the work and frees the request; no callback follows. The status is for the log. */
void request_cancel(struct request *request, enum status why);

/* Both check their input, and reply later unless they fail or *out is cancelled. */
enum status coordinator_tokenize(struct coordinator *coordinator, struct client_text model,
                                 struct client_text text, bool no_special,
                                 struct text_job_reply reply, struct text_job **out,
                                 struct error *err);
enum status coordinator_detokenize(struct coordinator *coordinator, struct client_text model,
                                   const uint32_t *ids, size_t count, bool no_special,
                                   struct text_job_reply reply, struct text_job **out,
                                   struct error *err);
