/* A stirred reactor, as a co-simulation FMU of FMI 2 or 3. build.py packs it.

   It yields more when it is hot, and it heats itself, but it must stay under 350 K. A heater and
   an on-off cooler act on its jacket. build.py adds the functions that no step calls. */
#include <math.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdlib.h>

enum { HEATING, COOLER, REACTOR, JACKET, PRODUCT, TOO_HOT, FEED, START, STEPS, COUNT };
enum { OK = 0, ERROR = 3 };

static void *make(void)
{
    double *v = calloc(COUNT, sizeof *v);
    if (v) {
        v[FEED] = 1;
        v[START] = 330;
    }
    return v;
}

static int begin(double *v)
{
    v[REACTOR] = v[START];
    v[JACKET] = v[START] - 8;
    return OK;
}

static int advance(double *v, double seconds)
{
    const int parts = (int)ceil(seconds);
    const double dt = seconds / parts;
    v[PRODUCT] = 0;
    for (int part = 0; part < parts; ++part) {
        const double rate = 0.3 * v[FEED] * exp((fmin(v[REACTOR], 380) - 350) / 30); /* kg/s */
        const double supply = 315 + 45 * v[HEATING] / 8000 - 25 * v[COOLER];         /* K */
        v[PRODUCT] += dt * rate;
        v[REACTOR] += dt * ((v[JACKET] - v[REACTOR]) / 120 + 0.35 * rate);
        v[JACKET] += dt * (supply - v[JACKET]) / 40;
    }
    v[TOO_HOT] = v[REACTOR] > 350;
    v[STEPS] += 1;
    return OK;
}

#define COPY(statement)                       \
    for (size_t i = 0; i < n; ++i) {          \
        if (refs[i] >= COUNT) return ERROR;   \
        statement;                            \
    }                                         \
    return OK;

#if FMI_VERSION == 2

#define ACCESS(Name, Type)                                                                    \
    int fmi2Get##Name(double *v, const unsigned *refs, size_t n, Type *x)                     \
    { COPY(x[i] = (Type)v[refs[i]]) }                                                         \
    int fmi2Set##Name(double *v, const unsigned *refs, size_t n, const Type *x)               \
    { COPY(v[refs[i]] = x[i]) }

ACCESS(Real, double)
ACCESS(Integer, int)
ACCESS(Boolean, int)

void *fmi2Instantiate(const char *name, int type, const char *guid, const char *resources,
                      const void *callbacks, int visible, int logging) { return make(); }
void fmi2FreeInstance(void *v) { free(v); }
int fmi2SetupExperiment(void *v, int has_tolerance, double tolerance, double start, int has_stop,
                        double stop) { return OK; }
int fmi2EnterInitializationMode(void *v) { return OK; }
int fmi2ExitInitializationMode(void *v) { return begin(v); }
int fmi2DoStep(void *v, double time, double seconds, int final) { return advance(v, seconds); }

#else

#define ACCESS(Name, Type)                                                                    \
    int fmi3Get##Name(double *v, const unsigned *refs, size_t n, Type *x, size_t values)      \
    { COPY(x[i] = (Type)v[refs[i]]) }                                                         \
    int fmi3Set##Name(double *v, const unsigned *refs, size_t n, const Type *x, size_t values)\
    { COPY(v[refs[i]] = x[i]) }

ACCESS(Float64, double)
ACCESS(Int32, int)
ACCESS(Boolean, bool)

void *fmi3InstantiateCoSimulation(const char *name, const char *token, const char *resources,
                                  bool visible, bool logging, bool events, bool early,
                                  const unsigned *intermediates, size_t n, void *environment,
                                  void *log, void *update) { return make(); }
void fmi3FreeInstance(void *v) { free(v); }
int fmi3EnterInitializationMode(void *v, bool has_tolerance, double tolerance, double start,
                                bool has_stop, double stop) { return OK; }
int fmi3ExitInitializationMode(void *v) { return begin(v); }
int fmi3DoStep(void *v, double time, double seconds, bool final, bool *event, bool *terminate,
               bool *early, double *reached)
{
    *event = *terminate = *early = false;
    *reached = time + seconds;
    return advance(v, seconds);
}

#endif
