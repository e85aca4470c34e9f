// Asks a language model one question, and prints its answer as it is generated.
//
//     cc chat.c $(pkg-config --cflags --libs schwann) -o chat
//     ./chat HuggingFaceTB/SmolLM2-135M-Instruct 'Why is the sky blue?'

#include <schwann.h>
#include <stdio.h>

// Stops the generation when nobody reads any more.
static int print(void *stream, const SchwannChunk *chunk) {
    fwrite(chunk->text, 1, chunk->text_bytes, stream);
    return fflush(stream) != 0;
}

int main(int argc, char **argv) {
    if (argc != 3) {
        fprintf(stderr, "usage: chat MODEL QUESTION\n");
        return 2;
    }
    SchwannLlm *llm = NULL;
    SchwannMessage question = {"user", argv[2]};
    SchwannOption sampling[] = {{"max_tokens", "64"}, {"temperature", "0.7"}, {"seed", "1"}};

    SchwannStatus status = schwann_llm_load(argv[1], NULL, 0, &llm);
    if (status == SCHWANN_STATUS_OK) status = schwann_chat(llm, &question, 1, sampling, 3, print, stdout);
    schwann_llm_unload(llm);
    if (status != SCHWANN_STATUS_OK) {
        fprintf(stderr, "error: %s\n", schwann_last_error());
        return 1;
    }
    putchar('\n');
    return 0;
}
