/* rpc_reflection.c: gRPC server reflection, from the descriptors that the build embeds. */
#include <assert.h>
#include <stdlib.h>
#include <string.h>

#include "net/rpc_services.h"
#include "proto/descriptor_set.h"
#include "proto/grpc/reflection/v1/reflection.pb-c.h"
#include "proto/wire.h"

typedef Grpc__Reflection__V1__ServerReflectionRequest reflection_request;
typedef Grpc__Reflection__V1__ServerReflectionResponse reflection_response;

#define ASKS(name) GRPC__REFLECTION__V1__SERVER_REFLECTION_REQUEST__MESSAGE_REQUEST_##name
#define ANSWERS(name) GRPC__REFLECTION__V1__SERVER_REFLECTION_RESPONSE__MESSAGE_RESPONSE_##name

enum {
    MAX_FILES = 64,
    NO_FILE = MAX_FILES
};

struct stream {
    const struct rpc_reflection *reflection;
    struct rpc_call *call;
};

enum status rpc_reflection_load(struct rpc_reflection *reflection, struct error *err)
{
    Outline__FileSet *set =
        outline__file_set__unpack(NULL, proto_descriptor_set_bytes, proto_descriptor_set);
    reflection->encoded = set;
    reflection->files = calloc(MAX_FILES, sizeof(Outline__File *));
    if (set == NULL || reflection->files == NULL)
        return error_no_memory(err);
    assert(set->n_files <= MAX_FILES);
    for (size_t i = 0; i < set->n_files; i++) {
        reflection->files[i] = outline__file__unpack(NULL, set->files[i].len, set->files[i].data);
        if (reflection->files[i] == NULL)
            return error_no_memory(err);
    }
    return STATUS_OK;
}

void rpc_reflection_free(struct rpc_reflection *reflection)
{
    for (size_t i = 0; reflection->files != NULL && i < MAX_FILES; i++)
        outline__file__free_unpacked(reflection->files[i], NULL);
    free(reflection->files);
    outline__file_set__free_unpacked(reflection->encoded, NULL);
}

/* Takes a whole name, and the dot after it if there is one, off the front of the symbol. */
static bool take_name(ProtobufCBinaryData *symbol, ProtobufCBinaryData name)
{
    if (name.len == 0 || symbol->len < name.len || memcmp(symbol->data, name.data, name.len) != 0)
        return false;
    bool more = symbol->len > name.len;
    if (more && symbol->data[name.len] != '.')
        return false;
    symbol->data += name.len + more;
    symbol->len -= name.len + more;
    return true;
}

static bool starts_with_one_of(ProtobufCBinaryData symbol, Outline__Definition **definitions,
                               size_t count)
{
    for (size_t i = 0; i < count; i++)
        if (take_name(&symbol, definitions[i]->name))
            return true;
    return false;
}

/* A method, field or nested type lies in the file of the definition around it. */
static size_t file_with_symbol(const struct rpc_reflection *reflection, ProtobufCBinaryData symbol)
{
    for (size_t i = 0; i < reflection->encoded->n_files; i++) {
        const Outline__File *file = reflection->files[i];
        ProtobufCBinaryData rest = symbol;
        if (take_name(&rest, file->package_name) &&
            (starts_with_one_of(rest, file->services, file->n_services) ||
             starts_with_one_of(rest, file->messages, file->n_messages) ||
             starts_with_one_of(rest, file->enums, file->n_enums)))
            return i;
    }
    return NO_FILE;
}

static size_t file_named(const struct rpc_reflection *reflection, ProtobufCBinaryData name)
{
    for (size_t i = 0; i < reflection->encoded->n_files; i++) {
        ProtobufCBinaryData own = reflection->files[i]->name;
        if (own.len == name.len && memcmp(own.data, name.data, name.len) == 0)
            return i;
    }
    return NO_FILE;
}

static void send_error(struct stream *stream, reflection_response response, enum status status,
                       const char *message)
{
    Grpc__Reflection__V1__ErrorResponse error = GRPC__REFLECTION__V1__ERROR_RESPONSE__INIT;
    error.error_code = (int32_t)status;
    error.error_message = wire_string(message);
    response.message_response_case = ANSWERS(ERROR_RESPONSE);
    response.error_response = &error;
    rpc_call_send(stream->call, &response.base);
}

/* The file comes first, and then all that it imports. */
static void send_file(struct stream *stream, reflection_response response, size_t wanted)
{
    if (wanted == NO_FILE) {
        send_error(stream, response, STATUS_NOT_FOUND, "this server has no such file or symbol");
        return;
    }
    const struct rpc_reflection *reflection = stream->reflection;
    ProtobufCBinaryData encoded[MAX_FILES];
    size_t order[MAX_FILES] = {wanted};
    bool listed[MAX_FILES] = {false};
    size_t count = 1;
    for (size_t i = 0; i < count; i++) {
        const Outline__File *file = reflection->files[order[i]];
        encoded[i] = reflection->encoded->files[order[i]];
        for (size_t j = 0; j < file->n_imports; j++) {
            size_t imported = file_named(reflection, file->imports[j]);
            if (imported != NO_FILE && !listed[imported]) {
                listed[imported] = true;
                order[count++] = imported;
            }
        }
    }
    Grpc__Reflection__V1__FileDescriptorResponse files =
        GRPC__REFLECTION__V1__FILE_DESCRIPTOR_RESPONSE__INIT;
    files.n_file_descriptor_proto = count;
    files.file_descriptor_proto = encoded;
    response.message_response_case = ANSWERS(FILE_DESCRIPTOR_RESPONSE);
    response.file_descriptor_response = &files;
    rpc_call_send(stream->call, &response.base);
}

static void send_services(struct stream *stream, reflection_response response)
{
    const struct rpc_service_names *names = stream->reflection->services;
    Grpc__Reflection__V1__ServiceResponse services[RPC_MAX_SERVICES];
    Grpc__Reflection__V1__ServiceResponse *pointers[RPC_MAX_SERVICES];
    for (size_t i = 0; i < names->count; i++) {
        grpc__reflection__v1__service_response__init(&services[i]);
        services[i].name = names->names[i];
        pointers[i] = &services[i];
    }
    Grpc__Reflection__V1__ListServiceResponse list =
        GRPC__REFLECTION__V1__LIST_SERVICE_RESPONSE__INIT;
    list.n_service = names->count;
    list.service = pointers;
    response.message_response_case = ANSWERS(LIST_SERVICES_RESPONSE);
    response.list_services_response = &list;
    rpc_call_send(stream->call, &response.base);
}

/* No message of proto3 has any. */
static void send_extensions(struct stream *stream, reflection_response response,
                            ProtobufCBinaryData type)
{
    if (file_with_symbol(stream->reflection, type) == NO_FILE) {
        send_error(stream, response, STATUS_NOT_FOUND, "this server has no such type");
        return;
    }
    Grpc__Reflection__V1__ExtensionNumberResponse none =
        GRPC__REFLECTION__V1__EXTENSION_NUMBER_RESPONSE__INIT;
    none.base_type_name = type;
    response.message_response_case = ANSWERS(ALL_EXTENSION_NUMBERS_RESPONSE);
    response.all_extension_numbers_response = &none;
    rpc_call_send(stream->call, &response.base);
}

static void on_request(void *owner, const ProtobufCMessage *message)
{
    struct stream *stream = owner;
    reflection_request *request = (reflection_request *)message;
    reflection_response response = GRPC__REFLECTION__V1__SERVER_REFLECTION_RESPONSE__INIT;
    response.valid_host = request->host;
    response.original_request = request;
    switch (request->message_request_case) {
    case ASKS(FILE_BY_FILENAME):
        send_file(stream, response, file_named(stream->reflection, request->file_by_filename));
        break;
    case ASKS(FILE_CONTAINING_SYMBOL):
        send_file(stream, response,
                  file_with_symbol(stream->reflection, request->file_containing_symbol));
        break;
    case ASKS(FILE_CONTAINING_EXTENSION):
        send_error(stream, response, STATUS_NOT_FOUND, "this server has no extensions");
        break;
    case ASKS(ALL_EXTENSION_NUMBERS_OF_TYPE):
        send_extensions(stream, response, request->all_extension_numbers_of_type);
        break;
    case ASKS(LIST_SERVICES):
        send_services(stream, response);
        break;
    default:
        send_error(stream, response, STATUS_INVALID, "the request asks for nothing");
    }
    rpc_call_pause(stream->call, true); /* A client that does not read gets no more answers. */
}

static void on_writable(void *owner)
{
    struct stream *stream = owner;
    rpc_call_pause(stream->call, false);
}

static void on_input_ended(void *owner)
{
    struct stream *stream = owner;
    rpc_call_finish(stream->call, NULL);
    free(stream);
}

static void on_closed(void *owner, const struct error *result)
{
    (void)result;
    free(owner);
}

static void handle_stream(void *context, struct rpc_call *call, const ProtobufCMessage *request)
{
    static const struct rpc_callbacks callbacks = {on_request, on_writable, on_input_ended,
                                                   on_closed};
    (void)request;
    struct stream *stream = malloc(sizeof *stream);
    if (stream == NULL) {
        rpc_call_fail(call, STATUS_EXHAUSTED, "out of memory");
        return;
    }
    *stream = (struct stream){context, call};
    rpc_call_adopt(call, &callbacks, stream);
}

/* The two versions differ in name alone. */
#define REFLECTION_METHOD(version)                                                    \
    {                                                                                 \
        .path = "/grpc.reflection." version ".ServerReflection/ServerReflectionInfo", \
        .request = &grpc__reflection__v1__server_reflection_request__descriptor,      \
        .response = &grpc__reflection__v1__server_reflection_response__descriptor,    \
        .client_streams = true,                                                       \
    }

static const struct rpc_method v1_method = REFLECTION_METHOD("v1");
static const struct rpc_method v1alpha_method = REFLECTION_METHOD("v1alpha");

const struct rpc_route rpc_reflection_routes[RPC_REFLECTION_ROUTE_COUNT] = {
    {&v1_method, handle_stream},
    {&v1alpha_method, handle_stream},
};
