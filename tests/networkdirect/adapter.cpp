/* The catalog, the provider, the adapter, and what they refuse to make. */
#include "harness.h"

SCENARIO(ALWAYS, the_catalog_lists_the_provider_once_beside_the_others)
{
    static WSAPROTOCOL_INFOW entries[100];
    DWORD bytes = sizeof entries[0];
    int error, ours = 0, tcp = 0;
    EQUAL(WSCEnumProtocols(nullptr, entries, &bytes, &error), SOCKET_ERROR);
    EQUAL(error, WSAENOBUFS);
    /* Programs that look the function up get the same. */
    auto enumerate = (decltype(&WSCEnumProtocols))(void (*)())GetProcAddress(GetModuleHandleA("ws2_32.dll"), "WSCEnumProtocols");
    int count = enumerate(nullptr, entries, &bytes, &error);
    EQUAL(count * sizeof entries[0], bytes);
    for (int index = 0; index < count; index++) {
        tcp += entries[index].iProtocol == IPPROTO_TCP;
        if (!winverbs::is_networkdirect(entries[index]) || wcsncmp(entries[index].szProtocol, L"WinVerbs", 8))
            continue;
        WCHAR path[2];
        int length = 2;
        EQUAL(WSCGetProviderPath(&entries[index].ProviderId, path, &length, &error), SOCKET_ERROR);
        EQUAL(error, WSAEFAULT);
        ours++;
    }
    EQUAL(ours, 1);
    HOLDS(tcp > 0);

    /* Microsoft's helper library needs this too. */
    HANDLE changes = nullptr;
    OK(WSAProviderConfigChange(&changes, nullptr, nullptr));
    HANDLE port = CreateIoCompletionPort(changes, nullptr, 0, 0);
    HOLDS(port);
    CloseHandle(changes), CloseHandle(port);
}

template <class Object> static void check_address_list(Object *object)
{
    alignas(8) char buffer[4096];
    auto list = (SOCKET_ADDRESS_LIST *)memset(buffer, 7, sizeof buffer);
    ULONG needed = 0, size;
    EQUAL(object->QueryAddressList(nullptr, nullptr), ND_INVALID_PARAMETER);
    EQUAL(object->QueryAddressList(nullptr, &needed), ND_BUFFER_OVERFLOW);
    EQUAL(object->QueryAddressList(list, &(size = needed - 1)), ND_BUFFER_OVERFLOW);
    HOLDS(size == needed && buffer[0] == 7);
    OK(object->QueryAddressList(list, &(size = sizeof buffer)));
    HOLDS(size == needed && buffer[needed] == 7);
    int found = 0;
    for (SOCKET_ADDRESS *entry = list->Address; entry < list->Address + list->iAddressCount; entry++) {
        UINT64 id;
        OK(provider->ResolveAddress(entry->lpSockaddr, entry->iSockaddrLength, &id));
        found += ULONG(entry->iSockaddrLength) == host.size && !memcmp(entry->lpSockaddr, host, host.size);
    }
    EQUAL(found, 1);
}

SCENARIO(ALWAYS, address_lists_come_whole_or_not_at_all)
{
    check_address_list<IND2Provider>(provider);
    check_address_list<IND2Adapter>(adapter);
}

SCENARIO(ALWAYS, only_a_local_address_leads_to_an_adapter)
{
    UINT64 id;
    Address foreign("203.0.113.9"), unknown = host;
    unknown.storage.ss_family = AF_APPLETALK;
    OK(provider->ResolveAddress(host.at(80), host.size, &id));
    EQUAL(id, limits.AdapterId);
    EQUAL(provider->ResolveAddress(foreign, foreign.size, &id), ND_INVALID_ADDRESS);
    EQUAL(provider->ResolveAddress(unknown, unknown.size, &id), ND_INVALID_ADDRESS);
    EQUAL(provider->ResolveAddress(host, host.size - 1, &id), ND_INVALID_ADDRESS);
    EQUAL(provider->ResolveAddress(nullptr, host.size, &id), ND_INVALID_ADDRESS);
    EQUAL(provider->ResolveAddress(host, host.size, nullptr), ND_INVALID_PARAMETER);

    void *made = &id;
    EQUAL(provider->OpenAdapter(IID_IND2Adapter, ~id, &made), ND_INVALID_PARAMETER);
    EQUAL(made, nullptr);
    EQUAL(provider->OpenAdapter(IID_IND2Listener, id, &made), E_NOINTERFACE);
    EQUAL(provider->OpenAdapter(IID_IND2Adapter, id, nullptr), ND_INVALID_PARAMETER);
}

SCENARIO(ALWAYS, a_query_needs_room_and_a_known_version)
{
    ND2_ADAPTER_INFO info[2] = {};
    ULONG size = 0;
    EQUAL(adapter->Query(nullptr, &size), ND_BUFFER_OVERFLOW);
    EQUAL(size, sizeof *info);
    EQUAL(adapter->Query(info, &size), ND_INVALID_PARAMETER);
    info->InfoVersion = ND_VERSION_1;
    EQUAL(adapter->Query(info, &--size), ND_BUFFER_OVERFLOW);
    EQUAL(info->AdapterId, 0);
    OK(adapter->Query(info, &(size = sizeof info)));
    EQUAL(size, sizeof *info);
    HOLDS(info->AdapterId == limits.AdapterId && info->MaxCallerData == 56 && info->MaxCalleeData == 148);
    EQUAL(info->AdapterFlags, ND_ADAPTER_FLAG_IN_ORDER_DMA_SUPPORTED | ND_ADAPTER_FLAG_CQ_RESIZE_SUPPORTED |
                                  ND_ADAPTER_FLAG_LOOPBACK_CONNECTIONS_SUPPORTED);
}

SCENARIO(ALWAYS, objects_give_their_own_interfaces_and_no_others)
{
    auto check = [](IUnknown *object, REFIID own, bool takes_requests) {
        Com<IUnknown> found;
        OK(object->QueryInterface(own, found.out()));
        EQUAL(found.object, object);
        OK(object->QueryInterface(__uuidof(IUnknown), found.out()));
        EQUAL(object->QueryInterface(IID_IND2Overlapped, found.out()), takes_requests ? S_OK : E_NOINTERFACE);
        EQUAL(object->QueryInterface(__uuidof(IClassFactory), found.out()), E_NOINTERFACE);
        EQUAL(object->AddRef(), 2);
        EQUAL(object->Release(), 1);
    };
    End end;
    check(provider, IID_IND2Provider, false);
    check(adapter, IID_IND2Adapter, false);
    check(end.queue, IID_IND2CompletionQueue, true);
    check(end.region, IID_IND2MemoryRegion, true);
    check(end.pair, IID_IND2QueuePair, false);
    check(end.connector, IID_IND2Connector, true);
    check(new_window(), IID_IND2MemoryWindow, false);
    check(new_listener(), IID_IND2Listener, true);
    check(new_shared_queue(1, 0), IID_IND2SharedReceiveQueue, true);
}

SCENARIO(ALWAYS, objects_take_only_the_adapters_own_file)
{
    Com<IUnknown> made;
    Request request;
    HANDLE copy, us = GetCurrentProcess();
    for (HANDLE wrong : {HANDLE(nullptr), INVALID_HANDLE_VALUE, request.hEvent}) {
        EQUAL(adapter->CreateCompletionQueue(IID_IND2CompletionQueue, wrong, 1, 0, 0, made.out()), ND_INVALID_HANDLE);
        EQUAL(adapter->CreateMemoryRegion(IID_IND2MemoryRegion, wrong, made.out()), ND_INVALID_HANDLE);
        EQUAL(adapter->CreateSharedReceiveQueue(IID_IND2SharedReceiveQueue, wrong, 1, 1, 0, 0, 0, made.out()), ND_INVALID_HANDLE);
        EQUAL(adapter->CreateConnector(IID_IND2Connector, wrong, made.out()), ND_INVALID_HANDLE);
        EQUAL(adapter->CreateListener(IID_IND2Listener, wrong, made.out()), ND_INVALID_HANDLE);
    }
    EQUAL(adapter->CreateOverlappedFile(nullptr), ND_INVALID_PARAMETER);
    HOLDS(DuplicateHandle(us, file, us, &copy, 0, FALSE, DUPLICATE_SAME_ACCESS));
    OK(adapter->CreateListener(IID_IND2Listener, copy, made.out()));
    CloseHandle(copy);
}

SCENARIO(ALWAYS, each_limit_is_granted_and_one_more_names_its_parameter)
{
    Com<IUnknown> made;
    auto queue = [&](ULONG depth) { return adapter->CreateCompletionQueue(IID_IND2CompletionQueue, file, depth, 0, 0, made.out()); };
    EQUAL(queue(0), ND_INVALID_PARAMETER_3);
    EQUAL(queue(limits.MaxCompletionQueueDepth + 1), ND_INVALID_PARAMETER_3);
    OK(queue(limits.MaxCompletionQueueDepth));

    auto shared = [&](ULONG depth, ULONG segments) {
        return adapter->CreateSharedReceiveQueue(IID_IND2SharedReceiveQueue, file, depth, segments, 0, 0, 0, made.out());
    };
    EQUAL(shared(0, 1), ND_INVALID_PARAMETER_3);
    EQUAL(shared(limits.MaxSharedReceiveQueueDepth + 1, 1), ND_INVALID_PARAMETER_3);
    EQUAL(shared(1, limits.MaxReceiveSge + 1), ND_INVALID_PARAMETER_4);
    OK(shared(limits.MaxSharedReceiveQueueDepth, limits.MaxReceiveSge));

    auto cq = new_queue();
    auto srq = new_shared_queue(1, 0);
    ULONG most[] = {limits.MaxReceiveQueueDepth, limits.MaxInitiatorQueueDepth, limits.MaxReceiveSge,
                    limits.MaxInitiatorSge, limits.MaxInlineDataSize};
    auto own = [&] { return adapter->CreateQueuePair(IID_IND2QueuePair, cq, cq, nullptr, most[0], most[1], most[2], most[3], most[4], made.out()); };
    auto sharing = [&] { return adapter->CreateQueuePairWithSrq(IID_IND2QueuePair, cq, cq, srq, nullptr, most[1], most[3], most[4], made.out()); };
    const HRESULT when_sharing[] = {0, ND_INVALID_PARAMETER_6, 0, ND_INVALID_PARAMETER_7, ND_INVALID_PARAMETER_8};
    for (int index = 0; index < 5; most[index++]--) {
        most[index]++;
        EQUAL(own(), ND_INVALID_PARAMETER_5 + index);
        if (when_sharing[index])
            EQUAL(sharing(), when_sharing[index]);
    }
    OK(own());
    OK(sharing());
}

SCENARIO(ASKED, running_out_of_queue_pairs_is_a_lack_of_resources)
{
    auto cq = new_queue();
    std::vector<Com<IUnknown>> pairs;
    auto create = [&] { return adapter->CreateQueuePair(IID_IND2QueuePair, cq, cq, nullptr, 1, 1, 1, 1, 0, pairs.emplace_back().out()); };
    HRESULT status;
    while ((status = create()) == ND_SUCCESS)
        HOLDS(pairs.size() < 1 << 16);
    EQUAL(status, ND_INSUFFICIENT_RESOURCES);
    pairs.front().release();
    OK(create());
}

SCENARIO(ALWAYS, an_object_of_another_kind_or_adapter_names_its_parameter)
{
    Joined ends;
    End &end = ends.a;
    Listening listening;
    auto window = new_window();
    auto srq = new_shared_queue(1, 0);

    auto own = static_cast<Com<IND2Adapter> &&>(adapter);
    HANDLE own_file = file;
    adapter = another_adapter();
    OK(adapter->CreateOverlappedFile(&file));
    End foreign;
    auto foreign_window = new_window();
    auto foreign_srq = new_shared_queue(1, 0);
    CloseHandle(file);
    adapter = static_cast<Com<IND2Adapter> &&>(own), file = own_file;

    /* The provider is of the wrong kind everywhere. */
    auto wrong = [](int round, IUnknown *of_another_adapter) { return round == 0 ? nullptr : round == 1 ? provider.object : of_another_adapter; };
    for (int round = 0; round < 3; round++) {
        Com<IUnknown> made;
        IUnknown *cq = wrong(round, foreign.queue), *pair = wrong(round, foreign.pair);
        EQUAL(adapter->CreateQueuePair(IID_IND2QueuePair, cq, end.queue, nullptr, 1, 1, 1, 1, 0, made.out()), ND_INVALID_PARAMETER_2);
        EQUAL(adapter->CreateQueuePair(IID_IND2QueuePair, end.queue, cq, nullptr, 1, 1, 1, 1, 0, made.out()), ND_INVALID_PARAMETER_3);
        EQUAL(adapter->CreateQueuePairWithSrq(IID_IND2QueuePair, cq, end.queue, srq, nullptr, 1, 1, 0, made.out()), ND_INVALID_PARAMETER_2);
        EQUAL(adapter->CreateQueuePairWithSrq(IID_IND2QueuePair, end.queue, cq, srq, nullptr, 1, 1, 0, made.out()), ND_INVALID_PARAMETER_3);
        EQUAL(adapter->CreateQueuePairWithSrq(IID_IND2QueuePair, end.queue, end.queue, wrong(round, foreign_srq), nullptr, 1, 1, 0, made.out()),
              ND_INVALID_PARAMETER_4);
        EQUAL(end.pair->Bind(nullptr, wrong(round, foreign.region), window, end.memory, 8, ND_OP_FLAG_ALLOW_READ), ND_INVALID_PARAMETER_2);
        EQUAL(end.pair->Bind(nullptr, end.region, wrong(round, foreign_window), end.memory, 8, ND_OP_FLAG_ALLOW_READ), ND_INVALID_PARAMETER_3);
        EQUAL(end.pair->Invalidate(nullptr, wrong(round, foreign_window), 0), ND_INVALID_PARAMETER_2);
        EQUAL(new_connector()->Connect(pair, listening.address, host.size, 0, 0, nullptr, 0, &end.request), ND_INVALID_PARAMETER_1);
        EQUAL(new_connector()->Accept(pair, 0, 0, nullptr, 0, &end.request), ND_INVALID_PARAMETER_1);
        EQUAL(listening.listener->GetConnectionRequest(wrong(round, foreign.connector), &end.request), ND_INVALID_PARAMETER_1);
    }
}

SCENARIO(ALWAYS, notifications_run_on_the_processors_of_the_process)
{
    auto check = [](auto queue) {
        USHORT group = 99;
        KAFFINITY affinity = 0;
        DWORD_PTR process, system;
        EQUAL(queue->GetNotifyAffinity(nullptr, &affinity), ND_INVALID_PARAMETER);
        EQUAL(queue->GetNotifyAffinity(&group, nullptr), ND_INVALID_PARAMETER);
        OK(queue->GetNotifyAffinity(&group, &affinity));
        HOLDS(GetProcessAffinityMask(GetCurrentProcess(), &process, &system));
        HOLDS(group == 0 && affinity == process);
    };
    check(new_queue());
    check(new_shared_queue(1, 0));
}

SCENARIO(ALWAYS, objects_outlive_their_provider_their_adapter_and_their_file)
{
    Joined ends;
    provider.release(), adapter.release();
    CloseHandle(file), file = nullptr;
    EQUAL(ends.b.queue->Notify(ND_CQ_NOTIFY_ANY, &ends.b.request), ND_PENDING);
    ends.a.queue.release();
    OK(ends.b.receive(8));
    OK(ends.a.send(8));
    OK(ends.b.request.end());
    ends.b.expect(Nd2RequestTypeReceive);
}
