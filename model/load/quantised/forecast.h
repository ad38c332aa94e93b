/* forecast.h: the layout of each matrix of a quantised checkpoint, for sizing it without its files.
 */
#pragma once

#include "base/json.h"
#include "model/load/checkpoint.h"

/* Fills config->matrix_layouts from the settings that config->quantisation was read from. Only
 * sizes depend on it, so it passes over what it cannot follow. */
enum status quant_forecast(const json_t *settings, struct model_config *config, struct error *err);

/* Corrects them by a joined checkpoint's tensors. */
enum status quant_forecast_correct(const struct checkpoint *checkpoint, struct model_config *config,
                                   struct error *err);

/* The layout of most of the layers' weights. */
enum layout quant_forecast_main_layout(const struct model_config *config);
