/* error.h: how every function reports a failure to its caller. */
#pragma once

/* The values are gRPC's status codes, so a status crosses the wire unchanged. */
enum status {
    STATUS_OK = 0,
    STATUS_CANCELLED = 1,
    STATUS_UNKNOWN = 2,
    STATUS_INVALID = 3,
    STATUS_DEADLINE = 4,
    STATUS_NOT_FOUND = 5,
    STATUS_EXISTS = 6,
    STATUS_DENIED = 7,
    STATUS_EXHAUSTED = 8, /* Memory, disk, a queue or any other limit. */
    STATUS_PRECONDITION = 9,
    STATUS_ABORTED = 10,
    STATUS_OUT_OF_RANGE = 11,
    STATUS_UNSUPPORTED = 12,
    STATUS_INTERNAL = 13,
    STATUS_UNAVAILABLE = 14,
    STATUS_CORRUPT = 15,
    STATUS_UNAUTHENTICATED = 16,
};

enum {
    ERROR_MESSAGE_BYTES = 1024
};

/* The message names the cause and, where there is one, the remedy. */
struct error {
    enum status status;
    char message[ERROR_MESSAGE_BYTES];
};

__attribute__((format(printf, 3, 4))) void error_record(struct error *err, enum status status,
                                                        const char *format, ...);

/* Records a failure and yields its status. A macro, so that analysers see which status. */
#define error_set(err, status, ...) (error_record((err), (status), __VA_ARGS__), (status))

#define error_no_memory(err) error_set((err), STATUS_EXHAUSTED, "out of memory")

/* Records "MESSAGE: strerror(errno_value)" with the status that fits errno_value. */
__attribute__((format(printf, 3, 4))) enum status error_errno(struct error *err, int errno_value,
                                                              const char *format, ...);

/* Puts "CONTEXT: " before a recorded message, and returns its status. */
__attribute__((format(printf, 2, 3))) enum status error_prefix(struct error *err,
                                                               const char *format, ...);

/* gRPC's name for the status, such as "INVALID_ARGUMENT". */
const char *status_name(enum status status);

/* Returns from the calling function if the call fails. */
#define TRY(call)                        \
    do {                                 \
        enum status try_status = (call); \
        if (try_status != STATUS_OK)     \
            return try_status;           \
    } while (0)
