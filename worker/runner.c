/* runner.c: the engine's thread, and the mailboxes between it and the loop. */
#include "worker/runner.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "base/bytes.h"
#include "base/clock.h"
#include "net/loop_signal.h"
#include "worker/pacer.h"

enum {
    /* How often an idle engine looks at the pack's background checksum. */
    IDLE_CHECK_S = 1
};

enum command_kind {
    COMMAND_ADD,
    COMMAND_CANCEL,
    COMMAND_GRANT
};

struct command {
    enum command_kind kind;
    uint32_t credits;
    uint64_t request_id;
    struct owned_request *request;
};

/* Each side swaps a mailbox for an empty one of its own, and reads it with the lock released. */
struct runner {
    const struct worker_options *options;
    const struct runner_callbacks *callbacks;
    void *owner;
    pthread_t thread;
    atomic_bool stopping;
    struct loop_signal signal;

    pthread_mutex_t lock;
    pthread_cond_t wake;
    struct bytes commands; /* Of struct command. */
    size_t backlog_bytes;
    bool command_lost;
    struct bytes outputs; /* Of struct runner_output. */
    struct engine_stats stats;
    bool loaded;
    bool failed;
    struct error failure;

    /* The engine thread's, but for the facts once `loaded` is set. */
    struct loaded_model model;
    struct bytes taken_commands;
    struct pacer pacer;

    /* The loop's. */
    struct bytes taken_outputs;
    bool told_loaded;
};

static void swap(struct bytes *a, struct bytes *b)
{
    struct bytes held = *a;
    *a = *b;
    *b = held;
}

static void clear_commands(struct bytes *commands)
{
    for (size_t i = 0; i < commands->size / sizeof(struct command); i++)
        free(((struct command *)commands->data)[i].request);
    commands->size = 0;
}

static void clear_outputs(struct bytes *outputs)
{
    for (size_t i = 0; i < outputs->size / sizeof(struct runner_output); i++)
        free(((struct runner_output *)outputs->data)[i].refusal);
    outputs->size = 0;
}

static enum status post_refusal(struct runner *runner, uint64_t request_id, struct error *err)
{
    struct runner_output output = {
        .event = {.request_id = request_id, .finish = ENGINE_FINISH_ERROR, .status = err->status},
        .refusal = strdup(err->message),
    };
    output.event.message = output.refusal != NULL ? output.refusal : "the request was refused";
    pthread_mutex_lock(&runner->lock);
    bool posted = bytes_append(&runner->outputs, &output, sizeof output);
    pthread_mutex_unlock(&runner->lock);
    if (!posted) {
        free(output.refusal);
        return error_no_memory(err);
    }
    loop_signal_send(&runner->signal);
    return STATUS_OK;
}

static enum status apply_commands(struct runner *runner, struct error *err)
{
    struct engine *engine = runner->model.engine;
    const struct command *commands = (const struct command *)runner->taken_commands.data;
    for (size_t i = 0; i < runner->taken_commands.size / sizeof *commands; i++) {
        const struct command *command = &commands[i];
        /* A new prompt makes the next step a long one. */
        if (command->kind == COMMAND_ADD && pacer_release(&runner->pacer, clock_now_ns()))
            loop_signal_send(&runner->signal);
        if (command->kind == COMMAND_CANCEL)
            engine_cancel(engine, command->request_id);
        else if (command->kind == COMMAND_GRANT)
            engine_grant(engine, command->request_id, command->credits);
        else if (engine_add(engine, &command->request->request, err) != STATUS_OK)
            TRY(post_refusal(runner, command->request_id, err));
    }
    clear_commands(&runner->taken_commands);
    return STATUS_OK;
}

/* Sleeps first if there is nothing to do. */
static enum status take_commands(struct runner *runner, struct error *err)
{
    bool idle = !engine_has_work(runner->model.engine);
    pthread_mutex_lock(&runner->lock);
    if (idle && runner->commands.size == 0 && !atomic_load(&runner->stopping)) {
        struct timespec until;
        clock_gettime(CLOCK_MONOTONIC, &until);
        until.tv_sec += IDLE_CHECK_S;
        pthread_cond_timedwait(&runner->wake, &runner->lock, &until);
    }
    swap(&runner->commands, &runner->taken_commands);
    bool was_backlogged = runner->backlog_bytes >= RUNNER_MAX_BACKLOG_BYTES;
    runner->backlog_bytes = 0;
    bool lost = runner->command_lost;
    pthread_mutex_unlock(&runner->lock);
    if (was_backlogged)
        loop_signal_send(&runner->signal);
    return lost ? error_no_memory(err) : STATUS_OK;
}

static enum status post_step(struct runner *runner, const struct paced_step *step,
                             struct error *err)
{
    bool posted = true;
    pthread_mutex_lock(&runner->lock);
    runner->stats = step->stats;
    for (uint32_t i = 0; i < step->events.count && posted; i++) {
        struct runner_output output = {.event = step->events.items[i]};
        posted = bytes_append(&runner->outputs, &output, sizeof output);
    }
    pthread_mutex_unlock(&runner->lock);
    if (pacer_step(&runner->pacer, step))
        loop_signal_send(&runner->signal);
    return posted ? STATUS_OK : error_no_memory(err);
}

static enum status run_engine(struct runner *runner, struct error *err)
{
    struct engine *engine = runner->model.engine;
    while (!atomic_load(&runner->stopping)) {
        TRY(take_commands(runner, err));
        TRY(apply_commands(runner, err));
        struct paced_step step = {.start_ns = clock_now_ns()};
        if (engine_has_work(engine))
            TRY(engine_step(engine, &step.events, err));
        /* After the step, so that no token leaves once its weights are known to be damaged. */
        TRY(model_check(runner->model.model, err));
        step.end_ns = clock_now_ns();
        step.stats = engine_stats(engine);
        step.more_work = engine_has_work(engine);
        TRY(post_step(runner, &step, err));
    }
    return STATUS_OK;
}

static enum status load_and_run(struct runner *runner, struct error *err)
{
    TRY(loaded_model_open(&runner->model, runner->options, &runner->stopping, err));
    pthread_mutex_lock(&runner->lock);
    runner->loaded = true;
    pthread_mutex_unlock(&runner->lock);
    loop_signal_send(&runner->signal);
    return run_engine(runner, err);
}

static void *thread_main(void *argument)
{
    struct runner *runner = argument;
    pthread_setname_np(pthread_self(), "shoal-engine");
    struct error err;
    if (load_and_run(runner, &err) != STATUS_OK) {
        pthread_mutex_lock(&runner->lock);
        runner->failed = true;
        runner->failure = err;
        pthread_mutex_unlock(&runner->lock);
        loop_signal_send(&runner->signal);
    }
    loaded_model_close(&runner->model);
    return NULL;
}

/* A callback may destroy the runner, whose memory lasts until its handle has closed. */
static void on_signal(void *context)
{
    struct runner *runner = context;
    pthread_mutex_lock(&runner->lock);
    swap(&runner->outputs, &runner->taken_outputs);
    struct engine_stats stats = runner->stats;
    bool loaded = runner->loaded;
    bool failed = runner->failed;
    pthread_mutex_unlock(&runner->lock);

    if (loaded && !runner->told_loaded) {
        runner->told_loaded = true;
        runner->callbacks->loaded(runner->owner, &runner->model.facts);
    }
    if (loaded && !atomic_load(&runner->stopping))
        runner->callbacks->stepped(
            runner->owner, (const struct runner_output *)runner->taken_outputs.data,
            runner->taken_outputs.size / sizeof(struct runner_output), &stats);
    clear_outputs(&runner->taken_outputs);
    if (failed && !atomic_exchange(&runner->stopping, true))
        runner->callbacks->failed(runner->owner, &runner->failure);
}

static void free_runner(void *context)
{
    struct runner *runner = context;
    clear_commands(&runner->commands);
    clear_commands(&runner->taken_commands);
    clear_outputs(&runner->outputs);
    bytes_free(&runner->commands);
    bytes_free(&runner->taken_commands);
    bytes_free(&runner->outputs);
    bytes_free(&runner->taken_outputs);
    pthread_cond_destroy(&runner->wake);
    pthread_mutex_destroy(&runner->lock);
    free(runner);
}

enum status runner_create(uv_loop_t *loop, const struct worker_options *options,
                          const struct runner_callbacks *callbacks, void *owner,
                          struct runner **out, struct error *err)
{
    struct runner *runner = calloc(1, sizeof *runner);
    if (runner == NULL)
        return error_no_memory(err);
    if (loop_signal_init(&runner->signal, loop, on_signal, runner, err) != STATUS_OK) {
        free(runner);
        return err->status;
    }
    runner->options = options;
    runner->callbacks = callbacks;
    runner->owner = owner;
    pthread_mutex_init(&runner->lock, NULL);
    pthread_condattr_t monotonic;
    pthread_condattr_init(&monotonic);
    pthread_condattr_setclock(&monotonic, CLOCK_MONOTONIC);
    pthread_cond_init(&runner->wake, &monotonic);
    pthread_condattr_destroy(&monotonic);

    int failure = pthread_create(&runner->thread, NULL, thread_main, runner);
    if (failure != 0) {
        loop_signal_close(&runner->signal, free_runner);
        return error_errno(err, failure, "cannot start the engine's thread");
    }
    *out = runner;
    return STATUS_OK;
}

void runner_destroy(struct runner *runner)
{
    if (runner == NULL)
        return;
    pthread_mutex_lock(&runner->lock);
    atomic_store(&runner->stopping, true);
    pthread_mutex_unlock(&runner->lock);
    pthread_cond_signal(&runner->wake);
    pthread_join(runner->thread, NULL);
    loop_signal_close(&runner->signal, free_runner);
}

static void post_command(struct runner *runner, struct command command)
{
    pthread_mutex_lock(&runner->lock);
    if (bytes_append(&runner->commands, &command, sizeof command)) {
        runner->backlog_bytes +=
            sizeof command + (command.request != NULL ? command.request->size : 0);
    } else {
        runner->command_lost = true;
        free(command.request);
    }
    pthread_mutex_unlock(&runner->lock);
    pthread_cond_signal(&runner->wake);
}

void runner_add(struct runner *runner, struct owned_request *request)
{
    post_command(runner, (struct command){.kind = COMMAND_ADD,
                                          .request_id = request->request.id,
                                          .request = request});
}

void runner_cancel(struct runner *runner, uint64_t request_id)
{
    post_command(runner, (struct command){.kind = COMMAND_CANCEL, .request_id = request_id});
}

void runner_grant(struct runner *runner, uint64_t request_id, uint32_t credits)
{
    post_command(runner, (struct command){
                             .kind = COMMAND_GRANT, .request_id = request_id, .credits = credits});
}

bool runner_backlogged(struct runner *runner)
{
    pthread_mutex_lock(&runner->lock);
    bool backlogged = runner->backlog_bytes >= RUNNER_MAX_BACKLOG_BYTES;
    pthread_mutex_unlock(&runner->lock);
    return backlogged;
}
