/* Regions and windows. */
#include "harness.h"

SCENARIO(ALWAYS, a_bad_registration_is_refused_and_leaves_the_region_unused)
{
    Request request;
    auto region = new_region();
    char *memory = new_memory();
    void *unmapped = VirtualAlloc(nullptr, 4096, MEM_RESERVE, PAGE_NOACCESS);
    void *read_only = VirtualAlloc(nullptr, 4096, MEM_COMMIT, PAGE_READONLY);
    EQUAL(region->Deregister(&request), ND_INVALID_DEVICE_STATE);
    EQUAL(region->Register(nullptr, 0, 0, &request), ND_INVALID_PARAMETER);
    EQUAL(region->Register(memory, 0, 0, &request), ND_INVALID_BUFFER_SIZE);
    EQUAL(region->Register(memory, limits.MaxRegistrationSize + 1, 0, &request), ND_INVALID_PARAMETER);
    EQUAL(region->Register(nullptr, 8, 0, &request), ND_ACCESS_VIOLATION);
    EQUAL(region->Register((void *)-4, 8, 0, &request), ND_ACCESS_VIOLATION);
    EQUAL(region->Register(unmapped, 8, 0, &request), ND_ACCESS_VIOLATION);
    EQUAL(region->Register(read_only, 8, ND_MR_FLAG_ALLOW_LOCAL_WRITE, &request), ND_ACCESS_VIOLATION);
    EQUAL(region->Register(memory, 8, 0x100, &request), ND_INVALID_PARAMETER_3);
    EQUAL(region->Register(memory, 8, 0, nullptr), ND_INVALID_PARAMETER);
    HOLDS(region->GetLocalToken() == 0 && region->GetRemoteToken() == 0);
    OK(request.end(region->Register(memory, 8, ND_MR_FLAG_DO_NOT_SECURE_VM, &request)));
    EQUAL(region->Register(memory, 8, 0, &request), ND_INVALID_DEVICE_STATE);
    VirtualFree(unmapped, 0, MEM_RELEASE), VirtualFree(read_only, 0, MEM_RELEASE);
}

static void write_byte(End &from, End &to, size_t offset, UINT32 token, HRESULT status)
{
    char byte = 42;
    ND2_SGE piece = {&byte, 1, 0};
    to.memory[offset] = 0;
    OK(from.pair->Write(nullptr, &piece, 1, to.address(offset), token, ND_OP_FLAG_INLINE));
    from.expect(Nd2RequestTypeWrite, status);
    EQUAL(to.memory[offset], status == ND_SUCCESS ? 42 : 0);
}

SCENARIO(ALWAYS, a_region_can_be_registered_again_and_its_old_token_opens_nothing)
{
    Joined ends;
    End &a = ends.a, &b = ends.b;
    UINT32 old = b.region->GetRemoteToken();
    OK(b.request.end(b.region->Deregister(&b.request)));
    OK(b.request.end(b.region->Register(b.memory, MEMORY, ALL_RIGHTS, &b.request)));
    write_byte(a, b, 0, b.region->GetRemoteToken(), ND_SUCCESS);

    a.region = registered(a.memory, 8, ND_MR_FLAG_RDMA_READ_SINK);
    ND2_SGE sink = a.piece(0, 1);
    OK(a.pair->Read(nullptr, &sink, 1, b.address(), b.region->GetRemoteToken(), 0));
    a.expect(Nd2RequestTypeRead);
    EQUAL(a.memory[0], 42);
    write_byte(a, b, 0, old, ND_ACCESS_VIOLATION);
}

/* The region of `b` gives the peer no rights of its own. */
struct Lending : Joined {
    Com<IND2MemoryWindow> window = new_window();
    Lending() { b.region = registered(b.memory, 4096, ND_MR_FLAG_ALLOW_LOCAL_WRITE); }

    UINT32 bind(size_t offset, ULONG flags)
    {
        OK(b.pair->Bind((void *)5, b.region, window, b.memory + offset, 16, flags));
        UINT32 token = window->GetRemoteToken();
        EQUAL(b.expect(Nd2RequestTypeBind).RequestContext, 5);
        return token;
    }

    void invalidate()
    {
        OK(b.pair->Invalidate((void *)6, window, 0));
        EQUAL(b.expect(Nd2RequestTypeInvalidate).RequestContext, 6);
    }
};

SCENARIO(ALWAYS, a_window_shows_its_part_with_its_rights_until_it_is_taken_back)
{
    for (int way = 0; way < 5; way++) {
        Lending lending;
        End &a = lending.a, &b = lending.b;
        UINT32 token = lending.bind(100, ND_OP_FLAG_ALLOW_READ | ND_OP_FLAG_ALLOW_WRITE);
        write_byte(a, b, 115, token, ND_SUCCESS);
        ND2_SGE sink = a.piece(0, 16);
        OK(a.pair->Read(nullptr, &sink, 1, b.address(100), token, 0));
        a.expect(Nd2RequestTypeRead);
        EQUAL(a.memory[15], 42);

        if (way == 1)
            lending.window.release();
        if (way >= 2)
            lending.invalidate();
        if (way == 3)
            write_byte(a, b, 100, lending.bind(100, ND_OP_FLAG_ALLOW_WRITE), ND_SUCCESS);
        if (way == 4)
            token = lending.bind(100, ND_OP_FLAG_ALLOW_READ);
        write_byte(a, b, way == 0 ? 116 : 100, token, ND_ACCESS_VIOLATION);
    }
}

SCENARIO(ALWAYS, a_region_with_a_window_is_busy)
{
    Lending lending;
    End &b = lending.b;
    lending.bind(0, ND_OP_FLAG_ALLOW_READ);
    EQUAL(b.region->Deregister(&b.request), ND_DEVICE_BUSY);
    OK(b.pair->Invalidate(nullptr, lending.window, ND_OP_FLAG_SILENT_SUCCESS | ND_OP_FLAG_READ_FENCE));
    OK(b.pair->Bind(nullptr, b.region, lending.window, b.memory, 8, ND_OP_FLAG_ALLOW_READ | ND_OP_FLAG_SILENT_SUCCESS));
    lending.invalidate();
    OK(b.request.end(b.region->Deregister(&b.request)));
}

SCENARIO(ALWAYS, a_window_cannot_show_more_than_its_region_has)
{
    Lending lending;
    End &b = lending.b;
    UINT32 token = lending.window->GetRemoteToken();
    auto bind = [&](IUnknown *region, char *start, SIZE_T length) {
        return b.pair->Bind(nullptr, region, lending.window, start, length, ND_OP_FLAG_ALLOW_WRITE);
    };
    EQUAL(bind(registered(b.memory, 8, 0), b.memory, 8), ND_ACCESS_VIOLATION);
    EQUAL(bind(new_region(), b.memory, 8), ND_ACCESS_VIOLATION);
    EQUAL(bind(b.region, b.memory - 1, 8), ND_ACCESS_VIOLATION);
    EQUAL(bind(b.region, b.memory + 1, 4096), ND_ACCESS_VIOLATION);
    EQUAL(bind(b.region, b.memory + 1, ~SIZE_T(0)), ND_ACCESS_VIOLATION);
    EQUAL(bind(b.region, b.memory, 0), ND_ACCESS_VIOLATION);
    EQUAL(lending.window->GetRemoteToken(), token);
    OK(bind(b.region, b.memory, 4096));
    b.expect(Nd2RequestTypeBind);
}

SCENARIO(ALWAYS, binding_a_bound_window_or_invalidating_an_unbound_one_is_an_invalid_request)
{
    Lending twice, never;
    twice.bind(0, ND_OP_FLAG_ALLOW_READ);
    OK(twice.b.pair->Bind(nullptr, twice.b.region, twice.window, twice.b.memory, 8, ND_OP_FLAG_ALLOW_READ));
    twice.b.expect(Nd2RequestTypeBind, ND_INVALID_DEVICE_REQUEST);
    OK(never.b.pair->Invalidate(nullptr, never.window, 0));
    never.b.expect(Nd2RequestTypeInvalidate, ND_INVALID_DEVICE_REQUEST);
}

/* The suite preloads an empty msmpi.dll. MS-MPI keeps memory registered after it is freed, and uses
 * the registration for what is allocated there next. The installed driver would send the old pages. */
SCENARIO(ASKED, ms_mpi_may_keep_a_registration_for_new_memory_at_its_address)
{
    Joined ends;
    char *memory = (char *)VirtualAlloc(nullptr, 4096, MEM_COMMIT, PAGE_READWRITE);
    auto region = registered(memset(memory, 1, 4096), 4096, 0);
    HOLDS(VirtualFree(memory, 0, MEM_DECOMMIT) && VirtualAlloc(memory, 4096, MEM_COMMIT, PAGE_READWRITE));
    ND2_SGE message = {memset(memory, 2, 4096), 4096, region->GetLocalToken()};
    OK(ends.b.receive(4096));
    OK(ends.a.pair->Send(nullptr, &message, 1, 0));
    ends.b.expect(Nd2RequestTypeReceive);
    EQUAL(ends.b.memory[4095], 2);
}
