#include "launcher/api/response.h"

#include <string.h>

#include "base/memory.h"

/* Decodes the prompt a token at a time, to learn where each starts. */
static void decode_prompt(const lks_api *api, const lks_tokens *tokens, lks_prompt_record *record) {
    if (!api->tokenizer) {
        for (size_t i = 0; i < tokens->count; i++) {
            LKS_PUSH(&record->tokens.starts, 0);
        }
        return;
    }
    lks_detokenizer detokenizer = lks_detokenizer_start(api->tokenizer, false, NULL, 0);
    for (size_t i = 0; i < tokens->count; i++) {
        LKS_PUSH(&record->tokens.starts, record->echo.length);
        lks_detokenizer_push(&detokenizer, tokens->items[i], &record->echo);
    }
    lks_detokenizer_finish(&detokenizer, &record->echo);
    lks_detokenizer_free(&detokenizer);
}

/* Text is echoed as it was given, without the special tokens that were put around it, so the
 * starts move back by the length of those in front. */
static void echo_given_text(const lks_buffer *given, lks_prompt_record *record) {
    lks_buffer *text = &record->echo;
    const char *found =
        text->data ? memmem(text->data, text->length, given->data, given->length) : NULL;
    size_t added = found ? (size_t)(found - text->data) : 0;
    for (size_t i = 0; i < record->tokens.starts.count; i++) {
        size_t *start = &record->tokens.starts.items[i];
        *start = *start > added ? *start - added : 0;
    }
    lks_buffer_truncate(text, 0);
    lks_buffer_append(text, given->data, given->length);
}

static lks_prompt_record start_prompt(const lks_api *api, const lks_request *request,
                                      const lks_prompt *prompt) {
    lks_prompt_record record = {0};
    if (lks_request_echoes_logprobs(request) || request->prompt_logprobs >= 0) {
        LKS_APPEND(&record.tokens.ids, prompt->tokens.items, prompt->tokens.count);
    }
    if (request->echo && !request->chat) {
        decode_prompt(api, &prompt->tokens, &record);
    }
    if (request->echo && prompt->text.data) {
        echo_given_text(&prompt->text, &record);
    }
    return record;
}

lks_response *lks_response_create(const lks_api *api, const lks_request *request) {
    size_t choice_count = request->prompts.count * request->choices;
    lks_response *response = LKS_NEW(lks_response, 1);
    *response = (lks_response){
        .api = api,
        .request = request,
        .created = api->settings.clock,
        .prompts = LKS_NEW(lks_prompt_record, request->prompts.count),
        .choices = LKS_NEW(lks_choice, choice_count),
        .choice_count = choice_count,
    };
    for (size_t i = 0; i < request->prompts.count; i++) {
        response->prompts[i] = start_prompt(api, request, &request->prompts.items[i]);
    }
    for (size_t i = 0; i < choice_count; i++) {
        response->choices[i] =
            lks_choice_start(api, request, &request->prompts.items[i / request->choices]);
    }
    return response;
}

void lks_response_destroy(lks_response *response) {
    if (!response) {
        return;
    }
    for (size_t i = 0; i < response->request->prompts.count; i++) {
        lks_scored_tokens_free(&response->prompts[i].tokens);
        lks_buffer_free(&response->prompts[i].echo);
    }
    for (size_t i = 0; i < response->choice_count; i++) {
        lks_choice_free(&response->choices[i]);
    }
    free(response->prompts);
    free(response->choices);
    free(response->failure);
    free(response);
}

static void fail_choice(lks_response *response, size_t index) {
    if (!response->failure) {
        response->failure = LKS_NEW(lks_refusal, 1);
        response->failure->code = "generation_failed";
        lks_error_set(&response->failure->error,
                      "choice %zu has no token to draw after %zu: the model's logits are not "
                      "finite, or the penalties and stop tokens leave none",
                      index, response->choices[index].tokens.ids.count);
    }
}

lks_response_progress lks_response_add(lks_response *response, size_t prompt,
                                       const lks_event *event, const lks_sample *scores) {
    const lks_request *request = response->request;
    lks_prompt_record *record = &response->prompts[prompt];
    size_t index = prompt * request->choices + event->choice;
    lks_choice *choice = &response->choices[index];
    if (event->kind == LKS_EVENT_PROMPT_SCORE) {
        LKS_PUSH(&record->tokens.scores, scores[event->score]);
        return LKS_RESPONSE_GROWING;
    }
    if (event->kind == LKS_EVENT_TOKEN) {
        const lks_sample *score = request->logprobs >= 0 ? &scores[event->score] : NULL;
        return lks_choice_push(choice, request, event->token, score) ? LKS_RESPONSE_STOPPED
                                                                     : LKS_RESPONSE_GROWING;
    }
    if (event->finish == LKS_FINISH_NO_TOKEN && !choice->ended) {
        fail_choice(response, index);
    }
    lks_choice_finish(choice, request);
    record->cached_tokens = (int)lks_max(record->cached_tokens, event->cached_tokens);
    response->finished++;
    return response->finished == response->choice_count ? LKS_RESPONSE_COMPLETE
                                                        : LKS_RESPONSE_GROWING;
}

lks_reply lks_response_count(const lks_response *response) {
    const lks_request *request = response->request;
    lks_reply reply = {.status = 200};
    for (size_t i = 0; i < request->prompts.count; i++) {
        reply.prompt_tokens += (int64_t)request->prompts.items[i].tokens.count;
        reply.cached_tokens += response->prompts[i].cached_tokens;
    }
    for (size_t i = 0; i < response->choice_count; i++) {
        const lks_choice *choice = &response->choices[i];
        reply.completion_tokens += (int64_t)choice->tokens.ids.count;
        reply.cut_off |= !lks_choice_met_a_stop(choice) && choice->tokens.ids.count > 0;
    }
    return reply;
}
