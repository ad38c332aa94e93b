/* sketch.c: lays the tensors out back to back, and writes a header that says so. */
#include "sketch.h"

#include <jansson.h>
#include <stdlib.h>
#include <string.h>

#include "base/macros.h"

#define MAX_DATA_BYTES MIB

/* A type's name has its bits, as BF16 and F8_E4M3 do. Beyond the limit it is SIZE_MAX. */
static size_t tensor_bytes(const char *type, const json_t *shape)
{
    uint64_t bytes = MAX_OF(strtoul(type + strcspn(type, "123456789"), NULL, 10) / 8, 1);
    for (size_t i = 0; i < json_array_size(shape); i++)
        if (__builtin_mul_overflow(bytes, (uint64_t)json_integer_value(json_array_get(shape, i)),
                                   &bytes))
            return SIZE_MAX;
    return bytes <= MAX_DATA_BYTES ? bytes : SIZE_MAX;
}

/* Any character is some digit, so that every mutation gives a value. */
static uint8_t digit_value(char digit)
{
    return (digit <= '9' ? digit : digit + 9) & 15;
}

static bool add_tensor(json_t *header, const char *name, json_t *entry, struct bytes *data)
{
    const char *type = NULL, *hex = NULL;
    json_t *shape = NULL;
    if (json_unpack(entry, "[sos]", &type, &shape, &hex) != 0)
        return false;
    const size_t start = data->size, size = tensor_bytes(type, shape);
    if (size > MAX_DATA_BYTES - start || !bytes_reserve(data, size + 1))
        return false;
    memset(data->data + start, 0, size);
    for (size_t i = 0; i < size && hex[2 * i] != '\0' && hex[2 * i + 1] != '\0'; i++)
        data->data[start + i] = (char)(digit_value(hex[2 * i]) << 4 | digit_value(hex[2 * i + 1]));
    data->size += size;
    json_t *described = json_pack("{sssOs[II]}", "dtype", type, "shape", shape, "data_offsets",
                                  (json_int_t)start, (json_int_t)data->size);
    return json_object_set_new(header, name, described) == 0;
}

bool sketch_expand(struct input sketch, struct bytes *file)
{
    json_t *tensors = json_loadb(sketch.data, sketch.size, 0, NULL);
    json_t *header = json_object();
    struct bytes data = {0};
    bool sound = json_is_object(tensors);
    const char *name = NULL;
    json_t *entry = NULL;
    json_object_foreach (tensors, name, entry)
        sound = sound && add_tensor(header, name, entry, &data);
    char *text = sound ? json_dumps(header, JSON_COMPACT) : NULL;
    const uint64_t length = text != NULL ? strlen(text) : 0;
    sound = text != NULL && bytes_append(file, &length, sizeof length) &&
            bytes_append(file, text, length) && bytes_append(file, data.data, data.size);
    free(text);
    bytes_free(&data);
    json_decref(header);
    json_decref(tensors);
    return sound;
}
