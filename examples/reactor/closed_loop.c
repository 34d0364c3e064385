/* Runs the exported policy against the reactor's own equations, and fails if it gets too hot. */
#include <stdio.h>

#include "policy.h"
#include "reactor.c"

int main(void)
{
    double *plant = make(), product = 0, hottest = 0;
    float obs[POLICY_OBS_SIZE], action[POLICY_ACTION_SIZE];
    policy_state state;

    begin(plant);
    policy_reset(&state);
    for (int step = 0; step < 200; ++step) {
        obs[POLICY_OBS_REACTOR] = (float)plant[REACTOR];
        obs[POLICY_OBS_JACKET] = (float)plant[JACKET];
        if (policy_act(&state, obs, action)) return 2; /* a real plant would go to a safe state */
        plant[HEATING] = action[POLICY_ACTION_HEATING];
        plant[COOLER] = action[POLICY_ACTION_COOLER];
        advance(plant, 10);
        product += plant[PRODUCT];
        hottest = fmax(hottest, plant[REACTOR]);
    }
    printf("%.0f kg of product, at no more than %.1f K\n", product, hottest);
    free(plant);
    return hottest > 350;
}
