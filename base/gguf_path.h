/* gguf_path.h: tells which files make up a GGUF model. Any thread. */
#pragma once

#include "base/file.h"

/* What a name such as NAME-00002-of-00003.gguf says. Any other .gguf name is part 1 of 1. */
struct gguf_name {
    size_t stem_bytes; /* Up to the end of NAME. */
    uint32_t part;     /* From 1. */
    uint32_t part_count;
};

/* False unless the name or path ends in .gguf, in any letter case. *out is set either way. */
bool gguf_name_parse(const char *path, struct gguf_name *out);

/* Whether the name is that of a .gguf file that holds a model: a hidden file, a vision projector
 * (mmproj), a draft for speculative decoding or an importance matrix does not. */
bool gguf_name_is_model(const char *path);

/* The path of another part of the same model; of the file itself if it is not split. */
enum status gguf_part_path(const char *path, uint32_t part, struct path *out, struct error *err);

/* Whether the path stands for a GGUF model, sound or not. These do:
 * - anything but a folder whose name ends in .gguf, even if it is absent;
 * - a file of any name that starts as a GGUF file does;
 * - a folder that holds GGUF models, but neither safetensors nor a tokenizer.json beside a
 *   config.json, which are all that a coordinator has of a transformers model. */
bool gguf_path_is_model(const char *path);

/* For such a path, the model's first file, which has the metadata. Links are not resolved, since
 * the other parts are found by name. STATUS_INVALID for a folder of several models. */
enum status gguf_first_part(const char *path, struct path *out, struct error *err);
