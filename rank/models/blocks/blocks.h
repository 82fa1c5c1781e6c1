/* The blocks that layers are made of. Each has a file that places its weights and runs it: joins
 * the stream, and leaves this rank's term of its result there. */
#pragma once

#include "rank/models/blocks/placer.h"
#include "rank/models/blocks/stream.h"

lks_attention_weights lks_place_attention(lks_placer *placer,
                                          const lks_attention_description *attention);
void lks_attend(lks_pass *pass, const lks_batch *batch, lks_stream *stream, int layer);

lks_recurrent_weights lks_place_delta(lks_placer *placer, const lks_delta_description *delta);
void lks_recur(lks_pass *pass, const lks_batch *batch, lks_stream *stream, int layer);

lks_dense_weights lks_place_dense(lks_placer *placer, const lks_feed_forward_description *layer);
void lks_feed_forward(lks_pass *pass, const lks_batch *batch, lks_stream *stream, int layer);
/* Its products alone, for an input that has been normed. */
void lks_run_dense(lks_pass *pass, const lks_batch *batch, int layer, lks_activations input,
                   lks_bf16 *output);

lks_expert_layer lks_place_mixture(lks_placer *placer, const lks_feed_forward_description *layer);
void lks_mix_experts(lks_pass *pass, const lks_batch *batch, lks_stream *stream, int layer);

/* The inputs, [tokens, layers, width], are made from a stream that holds just the embedding. */
lks_layer_input_sources lks_place_layer_input_sources(lks_placer *placer);
const lks_bf16 *lks_make_layer_inputs(lks_pass *pass, const lks_batch *batch,
                                      const lks_stream *stream);
lks_layer_input_weights lks_place_layer_input(lks_placer *placer);
void lks_add_layer_input(lks_pass *pass, const lks_batch *batch, lks_stream *stream, int layer);
