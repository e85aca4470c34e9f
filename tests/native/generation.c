// Holds the C interface of language models to its header. It takes a chat model and a model that is none, and prints
// the id and the log-probability of each token that the first generates for "the cat".

#include <schwann.h>
#include <stdio.h>
#include <stdlib.h>

#define CHECK(condition) \
    ((condition) ? (void)0 : (fprintf(stderr, "line %d: %s\n", __LINE__, schwann_last_error()), exit(1)))
#define WORKS(call) CHECK((call) == SCHWANN_STATUS_OK)
#define FAILS(call, status, words) CHECK((call) == SCHWANN_STATUS_##status && strstr(schwann_last_error(), words))

static int print(void *finish, const SchwannChunk *chunk) {
    CHECK(chunk->output == 0 && chunk->text[chunk->text_bytes] == 0);
    for (size_t index = 0; index < chunk->token_count; index++) {
        const SchwannLogprob *token = &chunk->logprobs[index];
        CHECK(token->top_count == 2 && token->top[0].token_id == chunk->token_ids[index]);
        CHECK(token->top[0].logprob == token->logprob && token->top[1].logprob <= token->logprob);
        printf("%u %.9g\n", (unsigned)chunk->token_ids[index], token->logprob);
    }
    *(SchwannFinish *)finish = chunk->finish;
    return 0;
}

static int stop_at_once(void *calls, const SchwannChunk *chunk) {
    CHECK(chunk->logprobs == NULL && chunk->finish == SCHWANN_FINISH_NONE);
    return ++*(int *)calls;
}

static int count_ends(void *ends, const SchwannChunk *chunk) {
    CHECK(chunk->output < 2);
    ((int *)ends)[chunk->output] += chunk->finish != SCHWANN_FINISH_NONE;
    return 0;
}

int main(int argc, char **argv) {
    CHECK(argc == 3);
    SchwannLlm *llm = NULL;
    SchwannModel *model = NULL;
    SchwannOption cache = {"cache_tokens", "256"};
    FAILS(schwann_load(argv[2], &cache, 1, &model), BAD_ARGUMENT, "`cache_tokens`");
    FAILS(schwann_llm_load(argv[2], NULL, 0, &llm), BAD_MODEL, "not a language model");
    FAILS(schwann_llm_load(argv[1], NULL, 0, NULL), BAD_ARGUMENT, "`llm` is null");
    FAILS(schwann_llm_load(argv[1], &(SchwannOption){"weights", "int2"}, 1, &llm), BAD_ARGUMENT, "int8");
    CHECK(llm == NULL && model == NULL);
    WORKS(schwann_llm_load(argv[1], &cache, 1, &llm));

    SchwannOption endless[] = {{"ignore_eos", "true"}, {"max_tokens", "8"}, {"logprobs", "2"}};
    int calls = 0;
    WORKS(schwann_generate(llm, "the cat", endless, 1, stop_at_once, &calls));
    CHECK(calls == 1);
    SchwannFinish finish = SCHWANN_FINISH_NONE;
    WORKS(schwann_generate(llm, "the cat", endless, 3, print, &finish));
    CHECK(finish == SCHWANN_FINISH_LENGTH);

    int ends[2] = {0, 0};
    SchwannMessage question = {"user", "the cat"};
    WORKS(schwann_chat(llm, &question, 1, (SchwannOption[]){{"outputs", "2"}, {"max_tokens", "4"}}, 2, count_ends, ends));
    CHECK(ends[0] == 1 && ends[1] == 1);

    FAILS(schwann_generate(NULL, "the", NULL, 0, print, NULL), BAD_ARGUMENT, "`llm` is null");
    FAILS(schwann_generate(llm, NULL, NULL, 0, print, NULL), BAD_ARGUMENT, "`prompt` is null");
    FAILS(schwann_generate(llm, "\xff", NULL, 0, print, NULL), BAD_ARGUMENT, "UTF-8");
    FAILS(schwann_generate(llm, "the", NULL, 0, NULL, NULL), BAD_ARGUMENT, "`on_chunk` is null");
    FAILS(schwann_generate(llm, "the", &cache, 1, print, NULL), BAD_ARGUMENT, "`cache_tokens`");
    FAILS(schwann_generate(llm, "the", &(SchwannOption){"top_p", "most"}, 1, print, NULL), BAD_ARGUMENT, "`most`");
    FAILS(schwann_generate(llm, "the", &(SchwannOption){"top_p", "2"}, 1, print, NULL), BAD_ARGUMENT, "up to 1");
    FAILS(schwann_chat(llm, NULL, 0, NULL, 0, print, NULL), BAD_INPUT, "empty");
    FAILS(schwann_chat(llm, &(SchwannMessage){"user", NULL}, 1, NULL, 0, print, NULL), BAD_ARGUMENT, "content");
    schwann_llm_unload(llm);
    schwann_llm_unload(NULL);
    return 0;
}
