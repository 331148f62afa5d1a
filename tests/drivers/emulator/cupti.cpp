// CUPTI's PC sampling, built against NVIDIA's header, with made-up samples. It refuses every call that is out of order
// or badly formed. NVIDIA's own library does nothing without a driver, so the test gives it each cubin's line table.

#include <cupti_pcsampling.h>

#include <algorithm>
#include <cstring>
#include <deque>
#include <map>
#include <string>
#include <vector>

namespace {

const char *const REASONS[] = {
    "smsp__pcsamp_sample_count",
    "smsp__pcsamp_warps_issue_stalled_long_scoreboard",
    "smsp__pcsamp_warps_issue_stalled_long_scoreboard_not_issued",
    "smsp__pcsamp_warps_issue_stalled_wait",
};
const uint32_t SAMPLES[] = {4, 3, 2, 1};  // at each address
constexpr uint32_t FIRST_INDEX = 10, COUNT = std::size(REASONS), DROPPED = 5, IN_DRIVER = 7;

struct Launch {
    uint64_t checksum;
    std::string function;
    size_t addresses;
};

struct Place {
    std::string folder, file;
    uint32_t line;
};

std::map<uint64_t, Place> places;  // by the offset at which each starts
std::deque<Launch> expected;
Launch current;
size_t delivered;
CUcontext context;
CUpti_PCSamplingData *buffer;
std::vector<uint32_t> chosen;
bool started, controlled;

void deliver(CUpti_PCSamplingData *data) {
    data->totalNumPcs = std::min(data->collectNumPcs, current.addresses - delivered);
    for (size_t at = 0; at < data->totalNumPcs; at++) {
        CUpti_PCSamplingPCData &each = data->pPcData[at];
        each.cubinCrc = current.checksum, each.functionName = current.function.data(), each.pcOffset = 16 * delivered++;
        each.stallReasonCount = 0;
        for (uint32_t index : chosen) each.stallReason[each.stallReasonCount++] = {index, SAMPLES[index - FIRST_INDEX]};
    }
    data->remainingNumPcs = current.addresses - delivered;
}

}  // namespace

extern "C" {
uint32_t period;
const char *failing;  // this function gives `failure`, once, after `calls_before_failure` good calls
int failure, calls_before_failure;

void expect_launch(uint64_t checksum, const char *function, size_t addresses) {
    expected.push_back({checksum, function, addresses});
}
void add_place(uint64_t offset, const char *folder, const char *file, uint32_t line) {
    places[offset] = {folder, file, line};
}
bool is_idle() { return !context && expected.empty(); }
}

static bool fails(const char *name) {
    if (!failing || strcmp(failing, name) || calls_before_failure--) return false;
    failing = nullptr;
    return true;
}

#define REQUIRE(condition) if (!(condition)) return CUPTI_ERROR_INVALID_OPERATION
#define ENTRY(name, parameters, ...)                                                     \
    CUptiResult cuptiPCSampling##name(CUpti_PCSampling##parameters##Params *given) {     \
        REQUIRE(given->size == CUpti_PCSampling##parameters##ParamsSize && !given->pPriv); \
        REQUIRE(given->ctx && (given->ctx == context || !strcmp(#name, "Enable")));      \
        if (fails(#name)) return (CUptiResult)failure;                                   \
        __VA_ARGS__;                                                                     \
        return CUPTI_SUCCESS;                                                            \
    }

CUptiResult cuptiGetResultString(CUptiResult result, const char **text) {
    *text = result == CUPTI_ERROR_INSUFFICIENT_PRIVILEGES ? "CUPTI_ERROR_INSUFFICIENT_PRIVILEGES"
            : result == CUPTI_ERROR_OUT_OF_MEMORY         ? "CUPTI_ERROR_OUT_OF_MEMORY"
                                                          : "a misuse";
    return CUPTI_SUCCESS;
}

CUptiResult cuptiGetCubinCrc(CUpti_GetCubinCrcParams *given) {
    if (fails("GetCubinCrc")) return (CUptiResult)failure;
    REQUIRE(given->size == CUpti_GetCubinCrcParamsSize && !memcmp(given->cubin, "\177ELF", 4));
    given->cubinCrc = std::hash<std::string>()({(const char *)given->cubin, given->cubinSize});
    return CUPTI_SUCCESS;
}

CUptiResult cuptiGetSassToSourceCorrelation(CUpti_GetSassToSourceCorrelationParams *given) {
    REQUIRE(given->size == CUpti_GetSassToSourceCorrelationParamsSize && given->functionName == current.function);
    REQUIRE(std::hash<std::string>()({(const char *)given->cubin, given->cubinSize}) == current.checksum);
    auto after = places.upper_bound(given->pcOffset);
    if (after == places.begin() || after == places.end()) return CUPTI_ERROR_UNKNOWN;
    auto &[folder, file, line] = (--after)->second;
    given->dirName = strdup(folder.c_str()), given->fileName = strdup(file.c_str()), given->lineNumber = line;
    return CUPTI_SUCCESS;
}

ENTRY(Enable, Enable, REQUIRE(!context); context = given->ctx)
// As the header says, it discards the records that have not been fetched.
ENTRY(Disable, Disable, if (started) expected.pop_front();
      context = nullptr, buffer = nullptr, controlled = started = false, delivered = current.addresses)
ENTRY(GetNumStallReasons, GetNumStallReasons, *given->numStallReasons = COUNT)
ENTRY(GetStallReasons, GetStallReasons, REQUIRE(given->numStallReasons == COUNT);
      for (uint32_t at = 0; at < COUNT; at++) {
          given->stallReasonIndex[at] = FIRST_INDEX + at;
          strncpy(given->stallReasons[at], REASONS[at], CUPTI_STALL_REASON_STRING_SIZE);
      })
ENTRY(SetConfigurationAttribute, ConfigurationInfo, for (size_t at = 0; at < given->numAttributes; at++) {
    auto &[kind, status, value] = given->pPCSamplingConfigurationInfo[at];
    if (kind == CUPTI_PC_SAMPLING_CONFIGURATION_ATTR_TYPE_SAMPLING_PERIOD) {
        period = value.samplingPeriodData.samplingPeriod;
        REQUIRE(5 <= period && period <= 31);
    } else if (kind == CUPTI_PC_SAMPLING_CONFIGURATION_ATTR_TYPE_STALL_REASON) {
        auto &[count, indices] = value.stallReasonData;
        chosen.assign(indices, indices + count);
    } else if (kind == CUPTI_PC_SAMPLING_CONFIGURATION_ATTR_TYPE_ENABLE_START_STOP_CONTROL) {
        controlled = value.enableStartStopControlData.enableStartStopControl;
    } else if (kind == CUPTI_PC_SAMPLING_CONFIGURATION_ATTR_TYPE_SAMPLING_DATA_BUFFER) {
        buffer = (CUpti_PCSamplingData *)value.samplingDataBufferData.samplingDataBuffer;
        REQUIRE(buffer->size == sizeof *buffer && buffer->pPcData[1].size == sizeof *buffer->pPcData);
    } else {
        REQUIRE(kind == CUPTI_PC_SAMPLING_CONFIGURATION_ATTR_TYPE_COLLECTION_MODE);
        REQUIRE(value.collectionModeData.collectionMode == CUPTI_PC_SAMPLING_COLLECTION_MODE_CONTINUOUS);
    }
})
ENTRY(Start, Start, REQUIRE(controlled && buffer && !started && delivered == current.addresses); started = true)
ENTRY(Stop, Stop, REQUIRE(started && !expected.empty()); started = false, current = expected.front(), delivered = 0;
      expected.pop_front(), deliver(buffer), buffer->droppedSamples = DROPPED;
      buffer->nonUsrKernelsTotalSamples = IN_DRIVER)
ENTRY(GetData, GetData, deliver((CUpti_PCSamplingData *)given->pcSamplingData))
