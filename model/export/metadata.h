/* metadata.h: describes a model in the keys of a GGUF file: all but its tokenizer and tensors. */
#pragma once

#include "base/gguf_writer.h"
#include "model/load/config.h"
#include "model/quantise/recipe.h"

#define EXPORT_CALIBRATION_KEY "shoal.calibration_tokens"

/* Puts the keys that say what kind of file it is. They come first. */
void export_general_keys(const struct model_config *config, enum recipe recipe,
                         struct gguf_writer *writer);

/* For a model whose config was read from that folder. It warns of whatever only shoal will honour.
 */
enum status export_folder_keys(const struct model_config *config, const char *folder,
                               struct gguf_writer *writer, struct error *err);

/* For a GGUF model: takes over every key that stays true, the tokenizer's too. They come last. */
enum status export_copied_keys(const char *path, struct gguf_writer *writer, struct error *err);
