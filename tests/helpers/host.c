/* A host of ONNX Runtime without Python, which runs a decoder as onnxruntime-genai does, on shared caches.
 *
 *     host MODEL THREADS HEAD_SIZE PROMPT_TOKENS ANSWER_TOKENS LOGITS_FILE
 *
 * MODEL is an .onnx file, or else a compiled model's folder. Token i is 100 + i. It writes the last logits of each
 * run, and prints the seconds for the session, the prompt and the answer, its peak memory in kB, and its mapped files. */
#include "example.c" /* The manual's. */
#include <stdlib.h>
#include <time.h>

enum { MAX_PORTS = 512 };
static const OrtApi *ort;
static OrtAllocator *allocator;

static void check(OrtStatus *status) {
    if (status) {
        fprintf(stderr, "%s\n", ort->GetErrorMessage(status));
        exit(1);
    }
}

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

static void *data_of(OrtValue *tensor) {
    void *data;
    check(ort->GetTensorMutableData(tensor, &data));
    return data;
}

static OrtValue *counting(int64_t length, int64_t first, int64_t step) {
    OrtValue *tensor;
    check(ort->CreateTensorAsOrtValue(allocator, (int64_t[]){1, length}, 2, ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64, &tensor));
    for (int64_t i = 0; i < length; i++) ((int64_t *)data_of(tensor))[i] = first + i * step;
    return tensor;
}

static void declared_shape(OrtTypeInfo *type, int64_t *shape, size_t rank) {
    const OrtTensorTypeAndShapeInfo *tensor;
    check(ort->CastTypeInfoToTensorInfo(type, &tensor));
    check(ort->GetDimensions(tensor, shape, rank));
}

static void print_lines(const char *path, const char *part) {
    char line[4096];
    FILE *file = fopen(path, "r");
    while (fgets(line, sizeof line, file))
        if (strstr(line, part)) fputs(strstr(line, part), stdout);
    fclose(file);
}

int main(int count, char **arguments) {
    if (count != 7) return 2;
    const char *model = arguments[1];
    int prompt = atoi(arguments[4]), total = prompt + atoi(arguments[5]);

    double start = now();
    OrtEnv *env;
    OrtSessionOptions *options;
    OrtSession *session;
    ort = OrtGetApiBase()->GetApi(ORT_API_VERSION);
    check(ort->CreateEnv(ORT_LOGGING_LEVEL_WARNING, "host", &env));
    check(ort->CreateSessionOptions(&options));
    check(ort->SetIntraOpNumThreads(options, atoi(arguments[2])));
    check(strstr(model, ".onnx") ? ort->CreateSession(env, model, options, &session)
                                 : open_compiled(ort, env, options, model, &session));
    printf("%f\n", now() - start);

    /* The inputs are the ids, the mask and the caches. The outputs are the logits and the caches. */
    char *input_names[MAX_PORTS], *output_names[MAX_PORTS];
    OrtValue *inputs[MAX_PORTS], *outputs[MAX_PORTS];
    OrtTypeInfo *type;
    size_t ports;
    int64_t shape[4];
    check(ort->GetAllocatorWithDefaultOptions(&allocator));
    check(ort->SessionGetInputCount(session, &ports));
    for (size_t i = 0; i < ports; i++) check(ort->SessionGetInputName(session, i, allocator, &input_names[i]));
    for (size_t i = 1; i < ports; i++) check(ort->SessionGetOutputName(session, i - 1, allocator, &output_names[i - 1]));
    for (size_t i = 2; i < ports; i++) {
        check(ort->SessionGetInputTypeInfo(session, i, &type));
        declared_shape(type, shape, 4);
        int64_t cache[] = {1, shape[1], total, atoi(arguments[3])};
        check(ort->CreateTensorAsOrtValue(allocator, cache, 4, ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT, &inputs[i]));
        memset(data_of(outputs[i - 1] = inputs[i]), 0, cache[1] * cache[2] * cache[3] * sizeof(float));
    }
    check(ort->SessionGetOutputTypeInfo(session, 0, &type));
    declared_shape(type, shape, 3);

    FILE *logits = fopen(arguments[6], "wb");
    start = now();
    for (int first = 0, stop = prompt; stop <= total; first = stop++) {
        inputs[0] = counting(stop - first, 100 + first, 1);
        inputs[1] = counting(stop, 1, 0);
        outputs[0] = NULL;
        check(ort->Run(session, NULL, (const char **)input_names, (const OrtValue **)inputs, ports,
                       (const char **)output_names, ports - 1, outputs));
        fwrite((float *)data_of(outputs[0]) + (stop - first - 1) * shape[2], sizeof(float), shape[2], logits);
        ort->ReleaseValue(inputs[0]);
        ort->ReleaseValue(inputs[1]);
        ort->ReleaseValue(outputs[0]);
        if (stop == prompt || stop == total) {
            printf("%f\n", now() - start);
            start = now();
        }
    }
    fclose(logits);
    print_lines("/proc/self/status", "VmHWM");
    print_lines("/proc/self/maps", "/");
    ort->ReleaseSession(session);
    ort->ReleaseSessionOptions(options);
    ort->ReleaseEnv(env);
    return 0;
}
