/* sessions.c: speaks the worker's half of shoal.internal.Worker. */
#include "worker/sessions.h"

#include <stdlib.h>

#include "base/log.h"
#include "base/macros.h"
#include "worker/messages.h"
#include "worker/outbox.h"

struct session {
    LIST_ENTRY(session) link;
    struct sessions *all;
    struct rpc_call *call;
    bool greeted;
    struct assignment_list assignments;
    struct outbox outbox;
    struct engine_stats told; /* What its last message said. */
};

static void cancel(struct sessions *all, struct assignment *assignment)
{
    runner_cancel(all->runner, assignment->request_id);
    assignments_remove(assignment);
}

static void free_session(struct session *session)
{
    while (!LIST_EMPTY(&session->assignments))
        cancel(session->all, LIST_FIRST(&session->assignments));
    outbox_free(&session->outbox);
    LIST_REMOVE(session, link);
    free(session);
}

static void end_session(struct session *session, const struct error *result)
{
    rpc_call_finish(session->call, result);
    free_session(session);
}

static void expel(struct session *session, const struct error *cause)
{
    log_warn("ending a coordinator's session: %s", cause->message);
    end_session(session, cause);
}

/* While requests run, the token count alone is no news: it changes with every step. */
static bool load_is_news(const struct engine_stats *now, const struct engine_stats *told)
{
    return now->running != told->running || now->waiting != told->waiting ||
           now->blocks_used != told->blocks_used || now->blocks_cached != told->blocks_cached ||
           now->preemptions != told->preemptions ||
           (now->running == 0 && now->generated_tokens != told->generated_tokens);
}

/* May end the session. */
static void flush(struct session *session)
{
    const struct engine_stats *stats = &session->all->stats;
    if (!session->greeted || !rpc_call_writable(session->call) ||
        (outbox_empty(&session->outbox) && !load_is_news(stats, &session->told)))
        return;
    session->told = *stats;
    struct error err;
    if (outbox_send(&session->outbox, session->call, stats, &err) != STATUS_OK)
        expel(session, &err);
}

static enum status greet(struct session *session, const Shoal__Internal__CoordinatorHello *peer,
                         struct error *err)
{
    if (peer == NULL)
        return error_set(err, STATUS_INVALID, "a session must begin with a hello");
    if (peer->protocol_version != SHOAL__INTERNAL__VERSION__VERSION_PROTOCOL)
        return error_set(err, STATUS_PRECONDITION,
                         "the coordinator speaks protocol %u, and this worker %d; run the same "
                         "release on both",
                         peer->protocol_version, SHOAL__INTERNAL__VERSION__VERSION_PROTOCOL);
    const struct model_facts *facts = &session->all->facts;
    Shoal__Internal__WorkerHello hello = SHOAL__INTERNAL__WORKER_HELLO__INIT;
    hello.protocol_version = SHOAL__INTERNAL__VERSION__VERSION_PROTOCOL;
    hello.worker_id = wire_string(session->all->worker_id);
    hello.fingerprint = wire_string(facts->fingerprint);
    hello.numerics_class = wire_string(facts->numerics_class);
    hello.max_context = facts->max_context;
    hello.vocab_size = facts->vocab_size;
    hello.max_batch = facts->max_batch;
    hello.kv_blocks = facts->kv_blocks;
    hello.weight_bytes = facts->weight_bytes;
    session->told = session->all->stats;
    Shoal__Internal__Load load = message_load(&session->told);
    Shoal__Internal__WorkerMessage message = SHOAL__INTERNAL__WORKER_MESSAGE__INIT;
    message.hello = &hello;
    message.load = &load;
    rpc_call_send(session->call, &message.base);
    session->greeted = true;
    return STATUS_OK;
}

static enum status assign(struct session *session, const Shoal__Internal__Command *command,
                          struct error *err)
{
    struct sessions *all = session->all;
    struct owned_request *owned;
    TRY(record_read(command->start->record, &all->facts, &owned, err));
    struct assignment *assignment =
        assignments_add(&all->assignments, session, &session->assignments, command->handle);
    if (assignment == NULL) {
        free(owned);
        return error_no_memory(err);
    }
    struct engine_request *request = &owned->request;
    assignment->epoch = command->epoch;
    assignment->position_limit = MAX_OF(command->start->position_limit, request->output_count);
    request->id = assignment->request_id;
    request->credits = assignment->position_limit - request->output_count;
    runner_add(all->runner, owned);
    return STATUS_OK;
}

/* A bad record fails its own request. A start that would confuse two assignments' outputs is a
 * fault of the whole session. */
static enum status start(struct session *session, const Shoal__Internal__Command *command,
                         struct assignment *held, struct error *err)
{
    if (held != NULL && command->epoch <= held->epoch)
        return error_set(err, STATUS_INVALID,
                         "request %llu was started with epoch %u while it runs with epoch %u",
                         (unsigned long long)command->handle, command->epoch, held->epoch);
    if (held != NULL)
        cancel(session->all, held);
    struct error refusal;
    if (assign(session, command, &refusal) == STATUS_OK)
        return STATUS_OK;
    struct engine_event event = {
        .finish = ENGINE_FINISH_ERROR, .status = refusal.status, .message = refusal.message};
    return outbox_add(&session->outbox, command->handle, command->epoch, &event, err);
}

static void credit(struct sessions *all, struct assignment *assignment, uint32_t position_limit)
{
    if (position_limit <= assignment->position_limit)
        return;
    runner_grant(all->runner, assignment->request_id, position_limit - assignment->position_limit);
    assignment->position_limit = position_limit;
}

/* An action that this release does not know is ignored, as a new field would be. */
static enum status obey(struct session *session, const Shoal__Internal__Command *command,
                        struct error *err)
{
    struct sessions *all = session->all;
    struct assignment *held = assignments_by_handle(&all->assignments, session, command->handle);
    if (command->action_case == SHOAL__INTERNAL__COMMAND__ACTION_START)
        return start(session, command, held, err);
    if (held == NULL || held->epoch != command->epoch)
        return STATUS_OK;
    if (command->action_case == SHOAL__INTERNAL__COMMAND__ACTION_CANCEL)
        cancel(all, held);
    else if (command->action_case == SHOAL__INTERNAL__COMMAND__ACTION_CREDIT)
        credit(all, held, command->credit->position_limit);
    return STATUS_OK;
}

static enum status read_message(struct session *session,
                                const Shoal__Internal__CoordinatorMessage *message,
                                struct error *err)
{
    if (!session->greeted)
        TRY(greet(session, message->hello, err));
    for (size_t i = 0; i < message->n_commands; i++)
        TRY(obey(session, message->commands[i], err));
    return STATUS_OK;
}

static void on_message(void *owner, const ProtobufCMessage *message)
{
    struct session *session = owner;
    struct error err;
    if (read_message(session, (const Shoal__Internal__CoordinatorMessage *)message, &err) !=
        STATUS_OK) {
        expel(session, &err);
        return;
    }
    rpc_call_pause(session->call, runner_backlogged(session->all->runner));
    flush(session);
}

static void on_writable(void *owner)
{
    flush(owner);
}

static void on_input_ended(void *owner)
{
    end_session(owner, NULL);
}

static void on_closed(void *owner, const struct error *result)
{
    log_debug("a coordinator's session ended: %s", result->message);
    free_session(owner);
}

void sessions_open(struct sessions *sessions, struct rpc_call *call)
{
    static const struct rpc_callbacks callbacks = {on_message, on_writable, on_input_ended,
                                                   on_closed};
    struct session *session = calloc(1, sizeof *session);
    if (session == NULL) {
        rpc_call_fail(call, STATUS_EXHAUSTED, "out of memory");
        return;
    }
    session->all = sessions;
    session->call = call;
    LIST_INSERT_HEAD(&sessions->list, session, link);
    rpc_call_adopt(call, &callbacks, session);
}

static void route_event(struct sessions *sessions, const struct engine_event *event)
{
    struct assignment *assignment = assignments_by_id(&sessions->assignments, event->request_id);
    if (assignment == NULL)
        return; /* Cancelled while the event was on its way. */
    struct session *session = assignment->session;
    struct error err;
    if (outbox_add(&session->outbox, assignment->handle, assignment->epoch, event, &err) !=
        STATUS_OK)
        expel(session, &err);
    else if (event->finish != ENGINE_FINISH_NONE)
        assignments_remove(assignment);
}

void sessions_report(struct sessions *sessions, const struct runner_output *outputs, size_t count,
                     const struct engine_stats *stats)
{
    sessions->stats = *stats;
    for (size_t i = 0; i < count; i++)
        route_event(sessions, &outputs[i].event);
    bool backlogged = runner_backlogged(sessions->runner);
    for (struct session *session = LIST_FIRST(&sessions->list), *next; session != NULL;
         session = next) {
        next = LIST_NEXT(session, link);
        rpc_call_pause(session->call, backlogged);
        flush(session);
    }
}

void sessions_end(struct sessions *sessions, const struct error *cause)
{
    for (struct session *session = LIST_FIRST(&sessions->list), *next; session != NULL;
         session = next) {
        next = LIST_NEXT(session, link);
        end_session(session, cause);
    }
}
