/* How the end of a request is reported, and cancelling and releasing with requests outstanding. */
#include "harness.h"

#include <algorithm>
#include <utility>

template <class Body> static HANDLE start_thread(Body &body)
{
    HANDLE thread = CreateThread(nullptr, 0, [](void *run) WINAPI -> DWORD { return (*(Body *)run)(), 0; }, &body, 0, nullptr);
    HOLDS(thread);
    return thread;
}

static void join_thread(HANDLE thread)
{
    EQUAL(WaitForSingleObject(thread, PATIENCE_MS), WAIT_OBJECT_0);
    CloseHandle(thread);
}

SCENARIO(ALWAYS, every_kind_of_request_reports_to_the_port_once)
{
    auto shared = new_shared_queue(2, 2);
    Listening listening;
    End client, server(shared);
    auto region = new_region();
    HANDLE port = bind_port();
    OVERLAPPED one = {}, two = {};
    auto expect = [&](std::vector<OVERLAPPED *> wanted) {
        std::vector<OVERLAPPED *> found;
        while (found.size() < wanted.size())
            found.push_back(next_packet(port, true));
        HOLDS(std::is_permutation(found.begin(), found.end(), wanted.begin()));
        for (OVERLAPPED *request : wanted)
            OK(region->GetOverlappedResult(request, FALSE));
    };
    EQUAL(region->Register(client.memory, 8, 0, &one), ND_PENDING);
    expect({&one});
    EQUAL(region->Deregister(&one), ND_PENDING);
    expect({&one});
    EQUAL(listening.listener->GetConnectionRequest(server.connector, &one), ND_PENDING);
    EQUAL(listening.listener->GetOverlappedResult(&one, FALSE), ND_PENDING);
    EQUAL(client.connector->Connect(client.pair, listening.address, host.size, 0, 0, nullptr, 0, &two), ND_PENDING);
    expect({&one});
    EQUAL(server.connector->Accept(server.pair, 0, 0, nullptr, 0, &one), ND_PENDING);
    expect({&two});
    EQUAL(client.connector->CompleteConnect(&two), ND_PENDING);
    expect({&one, &two});
    OK(shared->Receive(nullptr, nullptr, 0));
    EQUAL(shared->Notify(&one), ND_PENDING);
    EQUAL(server.queue->Notify(ND_CQ_NOTIFY_ANY, &two), ND_PENDING);
    OK(client.send(0));
    expect({&one, &two});
    EQUAL(server.connector->NotifyDisconnect(&one), ND_PENDING);
    EQUAL(client.connector->Disconnect(&two), ND_PENDING);
    expect({&one});
    EQUAL(server.connector->Disconnect(&one), ND_PENDING);
    expect({&one, &two});
    EQUAL(next_packet(port, true, 0), nullptr);
    CloseHandle(port);
}

SCENARIO(ALWAYS, a_failure_is_a_failed_packet_and_a_refusal_is_none)
{
    End end;
    HANDLE port = bind_port();
    DWORD bytes;
    EQUAL(end.connector->Disconnect(&end.request), ND_CONNECTION_INVALID);
    EQUAL(end.region->Register(end.memory, 8, 0, &end.request), ND_INVALID_DEVICE_STATE);
    EQUAL(WaitForSingleObject(end.request.hEvent, 0), WAIT_TIMEOUT);
    EQUAL(next_packet(port, false, 0), nullptr);

    EQUAL(end.start_connect(Address(Listening().address)), ND_PENDING);
    EQUAL(next_packet(port, false), &end.request);
    EQUAL(end.request.end(), ND_CONNECTION_REFUSED);
    EQUAL(end.connector->GetOverlappedResult(&end.request, FALSE), ND_CONNECTION_REFUSED);
    HOLDS(!GetOverlappedResult(file, &end.request, &bytes, FALSE) && GetLastError() == ERROR_CONNECTION_REFUSED);
    EQUAL(end.connector->GetOverlappedResult(nullptr, FALSE), ND_INVALID_PARAMETER);
    CloseHandle(port);
}

SCENARIO(ALWAYS, an_event_is_reset_and_set_and_its_low_bit_keeps_the_packet_away)
{
    auto queue = new_queue();
    HANDLE port = bind_port();
    Request event;
    OVERLAPPED request = {};
    request.hEvent = HANDLE(ULONG_PTR(event.hEvent) | 1);
    SetEvent(event.hEvent);
    EQUAL(queue->Notify(ND_CQ_NOTIFY_ANY, &request), ND_PENDING);
    EQUAL(WaitForSingleObject(event.hEvent, 0), WAIT_TIMEOUT);
    OK(queue->CancelOverlappedRequests());
    EQUAL(WaitForSingleObject(event.hEvent, 0), WAIT_OBJECT_0);
    EQUAL(next_packet(port, false, 0), nullptr);

    /* A handle that is no event is refused, and one that is closed too early loses no packet. */
    request.hEvent = port;
    EQUAL(queue->Notify(ND_CQ_NOTIFY_ANY, &request), ND_INVALID_HANDLE);
    request.hEvent = CreateEventW(nullptr, TRUE, FALSE, nullptr);
    EQUAL(queue->Notify(ND_CQ_NOTIFY_ANY, &request), ND_PENDING);
    CloseHandle(request.hEvent);
    OK(queue->CancelOverlappedRequests());
    EQUAL(next_packet(port, false, 0), &request);
    CloseHandle(port);
}

SCENARIO(ALWAYS, each_file_has_its_own_port_and_a_cancel_reports_its_objects_requests_at_once_in_order)
{
    auto queue = new_queue(), neighbour = new_queue();
    HANDLE first_file = file, first_port = bind_port();
    OK(adapter->CreateOverlappedFile(&file));
    auto elsewhere = new_queue();
    OVERLAPPED requests[3] = {}, neighbours = {}, others = {};
    EQUAL(neighbour->Notify(ND_CQ_NOTIFY_ANY, &neighbours), ND_PENDING);
    EQUAL(elsewhere->Notify(ND_CQ_NOTIFY_ANY, &others), ND_PENDING);
    /* A port that is bound later still gets the packet. */
    HANDLE second_port = bind_port();
    for (ULONG type = 0; type < 3; type++)
        EQUAL(queue->Notify(type, &requests[type]), ND_PENDING);
    OK(queue->CancelOverlappedRequests());
    OK(elsewhere->CancelOverlappedRequests());
    for (OVERLAPPED &request : requests)
        EQUAL(next_packet(first_port, false, 0), &request);
    EQUAL(next_packet(first_port, false, 0), nullptr);
    EQUAL(next_packet(second_port, false, 0), &others);
    neighbour.release();
    EQUAL(next_packet(first_port, false, 0), &neighbours);
    CloseHandle(first_file), CloseHandle(first_port), CloseHandle(second_port);
}

SCENARIO(ALWAYS, a_request_outlives_its_thread_and_can_be_awaited_with_or_without_an_event)
{
    for (bool has_event : {true, false}) {
        Joined ends;
        OVERLAPPED request = {};
        request.hEvent = has_event ? CreateEventW(nullptr, FALSE, FALSE, nullptr) : nullptr;
        auto start = [&] { EQUAL(ends.b.queue->Notify(ND_CQ_NOTIFY_ANY, &request), ND_PENDING); };
        auto wait = [&] { OK(ends.b.queue->GetOverlappedResult(&request, TRUE)); };
        join_thread(start_thread(start));
        HANDLE waiter = start_thread(wait);
        EQUAL(WaitForSingleObject(waiter, 20), WAIT_TIMEOUT);
        OK(ends.b.receive(8));
        OK(ends.a.send(8));
        join_thread(waiter);
        if (has_event)
            CloseHandle(request.hEvent);
    }
}

/* The first thread sleeps in GetOverlappedResult, whose Notify may succeed at once, and the second on the event. */
SCENARIO(ALWAYS, two_threads_that_sleep_between_messages_miss_no_notification)
{
    enum { ROUNDS = 500 };
    Joined ends;
    auto play = [](End &end, bool serves) {
        for (int round = 0; round < ROUNDS; round++) {
            if (serves)
                OK(end.send(8));
            for (ND2_RESULT result = {}; result.RequestContext == nullptr; OK(result.Status)) {
                while (!end.queue->GetResults(&result, 1)) {
                    HRESULT started = end.queue->Notify(ND_CQ_NOTIFY_ANY, &end.request);
                    OK(serves && started == ND_PENDING ? end.queue->GetOverlappedResult(&end.request, TRUE) : end.request.end(started));
                }
            }
            OK(end.receive(8, 1));
            if (!serves)
                OK(end.send(8));
        }
    };
    OK(ends.a.receive(8, 1));
    OK(ends.b.receive(8, 1));
    auto first = [&] { play(ends.a, true); };
    HANDLE thread = start_thread(first);
    play(ends.b, false);
    join_thread(thread);
}

SCENARIO(ALWAYS, releasing_a_queue_pair_or_a_connector_cancels_the_step_that_waits)
{
    for (bool releases_pair : {true, false}) {
        Listening listening;
        End early, client, server, waiting, late;
        auto release = [&](End &end) {
            releases_pair ? end.pair.release() : end.connector.release();
            HOLDS(!end.request.is_pending());
            EQUAL(end.request.end(), ND_CANCELED);
        };
        reach_reply(listening, client, server);
        release(server);
        reach_request(listening, early, late);
        release(early);
        EQUAL(listening.listener->GetConnectionRequest(waiting.connector, &waiting.request), ND_PENDING);
        if (releases_pair)
            OK(listening.listener->CancelOverlappedRequests());
        release(waiting);
    }
}

/* Every object has a request outstanding. Each order cancels some objects first, and releases them all. */
SCENARIO(ALWAYS, objects_with_requests_can_be_cancelled_and_released_in_any_order)
{
    for (unsigned seed = 1; seed <= 24; seed++) {
        CloseHandle(file);
        OK(adapter->CreateOverlappedFile(&file));
        auto shared = new_shared_queue(2, 1);
        Listening listening, silent;
        End a, b(shared), waiting, connecting;
        join(a, b);
        auto window = new_window();
        OK(a.pair->Bind(nullptr, a.region, window, a.memory, 8, ND_OP_FLAG_ALLOW_READ));
        a.expect(Nd2RequestTypeBind);
        OK(a.receive(8));

        HANDLE port = bind_port();
        OVERLAPPED requests[7] = {};
        EQUAL(shared->Notify(&requests[0]), ND_PENDING);
        EQUAL(a.queue->Notify(ND_CQ_NOTIFY_ANY, &requests[1]), ND_PENDING);
        EQUAL(b.queue->Notify(ND_CQ_NOTIFY_ERRORS, &requests[2]), ND_PENDING);
        EQUAL(a.connector->NotifyDisconnect(&requests[3]), ND_PENDING);
        EQUAL(seed % 2 ? b.connector->NotifyDisconnect(&requests[4]) : b.connector->Disconnect(&requests[4]), ND_PENDING);
        EQUAL(listening.listener->GetConnectionRequest(waiting.connector, &requests[5]), ND_PENDING);
        EQUAL(connecting.connector->Connect(connecting.pair, silent.address, host.size, 0, 0, nullptr, 0, &requests[6]), ND_PENDING);

        std::vector<IUnknown *> objects;
        auto take = [&](auto &...owners) { (objects.push_back(std::exchange(owners.object, nullptr)), ...); };
        take(shared, window, listening.listener, silent.listener, a.queue, a.pair, a.connector, a.region, b.queue, b.pair,
             b.connector, waiting.connector, connecting.connector, connecting.pair);
        srand(seed);
        for (size_t left = objects.size(); left > 1; left--)
            std::swap(objects[left - 1], objects[rand() % left]);
        auto release_from = [&](size_t first) {
            for (size_t index = first; index < objects.size(); index += 2) {
                Com<IND2Overlapped> requester;
                if ((seed + index) % 3 == 0 && objects[index]->QueryInterface(IID_IND2Overlapped, requester.out()) == S_OK)
                    OK(requester->CancelOverlappedRequests());
                requester.release();
                EQUAL(objects[index]->Release(), 0);
            }
        };
        auto odd_ones = [&] { release_from(1); };
        HANDLE thread = start_thread(odd_ones);
        release_from(0);
        join_thread(thread);

        for (OVERLAPPED &request : requests)
            HOLDS(HasOverlappedIoCompleted(&request));
        int packets[7] = {};
        OVERLAPPED_ENTRY entry;
        for (ULONG count; GetQueuedCompletionStatusEx(port, &entry, 1, &count, 0, FALSE);)
            packets[entry.lpOverlapped - requests]++;
        EQUAL(std::count(packets, packets + 7, 1), 7);
        CloseHandle(port);
    }
}

/* The suite has this program asked for its handle to the driver when the file C:\remove appears. */
SCENARIO(ASKED, a_removed_driver_ends_every_request)
{
    auto shared = new_shared_queue(2, 1);
    Joined ends;
    Listening listening;
    End waiting;
    Request requests[4];
    EQUAL(shared->Notify(&requests[0]), ND_PENDING);
    EQUAL(ends.a.queue->Notify(ND_CQ_NOTIFY_ERRORS, &requests[1]), ND_PENDING);
    EQUAL(listening.listener->GetConnectionRequest(waiting.connector, &requests[2]), ND_PENDING);
    EQUAL(ends.a.connector->NotifyDisconnect(&requests[3]), ND_PENDING);
    fclose(fopen("C:\\remove", "w"));
    for (Request &request : requests)
        EQUAL(request.end(), ND_DEVICE_REMOVED);

    Com<IUnknown> made;
    EQUAL(adapter->CreateCompletionQueue(IID_IND2CompletionQueue, file, 1, 0, 0, made.out()), ND_DEVICE_REMOVED);
    EQUAL(adapter->CreateMemoryWindow(IID_IND2MemoryWindow, made.out()), ND_DEVICE_REMOVED);
    EQUAL(adapter->CreateSharedReceiveQueue(IID_IND2SharedReceiveQueue, file, 1, 1, 0, 0, 0, made.out()), ND_DEVICE_REMOVED);
    EQUAL(adapter->CreateQueuePair(IID_IND2QueuePair, waiting.queue, waiting.queue, nullptr, 1, 1, 1, 1, 0, made.out()), ND_DEVICE_REMOVED);
    EQUAL(waiting.queue->Resize(512), ND_DEVICE_REMOVED);
    EQUAL(shared->Modify(512, 0), ND_DEVICE_REMOVED);
    EQUAL(new_region()->Register(waiting.memory, 8, 0, &waiting.request), ND_DEVICE_REMOVED);
    EQUAL(new_connector()->Bind(host.at(7402), host.size), ND_DEVICE_REMOVED);
    EQUAL(waiting.start_connect(listening.address), ND_DEVICE_REMOVED);
    EQUAL(ends.b.request.end(ends.b.connector->Disconnect(&ends.b.request)), ND_DEVICE_REMOVED);
    OK(waiting.request.end(waiting.region->Deregister(&waiting.request)));
}
