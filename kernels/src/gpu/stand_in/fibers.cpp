// Follows a kernel's source, and runs its grid on a CPU: one threadgroup at a time, with a fiber for each thread.

// Pushes the registers that a call must keep, leaves the stack pointer in `*from`, and resumes the fiber at `to`.
extern "C" void switch_fiber(void** from, void* to);
asm(".pushsection .text\n"
    "switch_fiber:\n"
    "push %rbx; push %rbp; push %r12; push %r13; push %r14; push %r15\n"
    "mov %rsp, (%rdi); mov %rsi, %rsp\n"
    "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbp; pop %rbx\n"
    "ret\n"
    ".popsection");

struct Meeting {
    uint members, arrived, held;
};

static const uint STACK_WORDS = 4096;
alignas(16) static void* stacks[THREADS][STACK_WORDS];
// Null once a thread has returned.
static void* fibers[THREADS];
static void* scheduler;
static uint current;
static uint3 block;
static constant Arguments* arguments;
static Meeting whole, simd_groups[THREADS / 32];
// A lane may be one meeting ahead of the others, so two sets of values take turns.
static uint offered[2][THREADS];
static float offered_fours[2][4 * THREADS];

static void attend(Meeting& meeting) {
    uint number = meeting.held;
    meeting.arrived++;
    while (meeting.held == number && meeting.arrived < meeting.members) switch_fiber(&fibers[current], scheduler);
    if (meeting.held == number) meeting.held++, meeting.arrived = 0;
}

void meet_threadgroup() { attend(whole); }
uint simd_lane() { return current % 32; }

const uint* meet_simd_group(uint value) {
    Meeting& meeting = simd_groups[current / 32];
    uint* values = offered[meeting.held % 2] + current / 32 * 32;
    values[simd_lane()] = value;
    attend(meeting);
    return values;
}

const float* share_in_simd_group(const float* first_two, const float* last_two) {
    Meeting& meeting = simd_groups[current / 32];
    float* values = offered_fours[meeting.held % 2] + current / 32 * 128;
    float* own = values + 4 * simd_lane();
    own[0] = first_two[0], own[1] = first_two[1], own[2] = last_two[0], own[3] = last_two[1];
    attend(meeting);
    return values;
}

static void live() {
    run(*arguments, current, block);
    whole.members--, simd_groups[current / 32].members--;
    fibers[current] = nullptr;
    void* abandoned;
    switch_fiber(&abandoned, scheduler);
}

extern "C" void dispatch(ulong address, const uint* grid) {
    arguments = (constant Arguments*)address;
    for (uint index = 0; index < grid[0] * grid[1] * grid[2]; index++) {
        block = uint3{index % grid[0], index / grid[0] % grid[1], index / grid[0] / grid[1]};
        whole = {THREADS, 0, 0};
        for (uint member = 0; member < THREADS; member++) {
            simd_groups[member / 32] = {32, 0, 0};
            stacks[member][STACK_WORDS - 2] = (void*)live;
            fibers[member] = &stacks[member][STACK_WORDS - 8];
        }
        while (whole.members > 0) {
            for (current = 0; current < THREADS; current++) {
                if (fibers[current] != nullptr) switch_fiber(&scheduler, fibers[current]);
            }
        }
    }
}

// The linker marks the ends of the section that holds the threadgroup's arrays, if there are any.
extern "C" __attribute__((weak, visibility("hidden"))) char __start_shared[], __stop_shared[];
extern "C" ulong shared_bytes() { return __stop_shared - __start_shared; }
