/* Gives a policy each row of in.bin: whether to reset, the readings, and any mask. For each, it
   writes the status and the action to out.bin. */
#include <stdio.h>

#include "policy.h"

#ifndef POLICY_MASK_SIZE
#define POLICY_MASK_SIZE 0
#endif

int main(void)
{
    static float row[1 + POLICY_OBS_SIZE + POLICY_MASK_SIZE], answer[1 + POLICY_ACTION_SIZE];
    FILE *in = fopen("in.bin", "rb"), *out = fopen("out.bin", "wb");
    policy_state state;
    while (fread(row, sizeof row, 1, in)) {
        if (row[0]) policy_reset(&state);
#if POLICY_MASK_SIZE
        bool allowed[POLICY_MASK_SIZE];
        for (int i = 0; i < POLICY_MASK_SIZE; ++i) allowed[i] = row[1 + POLICY_OBS_SIZE + i];
        answer[0] = policy_act_masked(&state, row + 1, allowed, answer + 1);
#else
        answer[0] = policy_act(&state, row + 1, answer + 1);
#endif
        fwrite(answer, sizeof answer, 1, out);
    }
    return fclose(in) | fclose(out);
}
