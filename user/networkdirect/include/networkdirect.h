/* NetworkDirect v2 for C++, for those who lack Microsoft's SDK. The names and layouts are the SDK's,
 * so a program that is built with either header runs on any provider. Link ws2_32. */
#ifndef WINVERBS_NETWORKDIRECT_H
#define WINVERBS_NETWORKDIRECT_H

#include <winsock2.h>
#include <ws2spi.h>
#include <ws2tcpip.h>
#include <unknwn.h>

#include <vector>

constexpr HRESULT
    ND_SUCCESS = 0, ND_TIMEOUT = 0x102, ND_PENDING = 0x103,
    ND_BUFFER_OVERFLOW = HRESULT(0x80000005),
    ND_DEVICE_BUSY = HRESULT(0x80000011),
    ND_NO_MORE_ENTRIES = HRESULT(0x8000001A),
    ND_UNSUCCESSFUL = HRESULT(0xC0000001),
    ND_ACCESS_VIOLATION = HRESULT(0xC0000005),
    ND_INVALID_HANDLE = HRESULT(0xC0000008),
    ND_INVALID_PARAMETER = HRESULT(0xC000000D),
    ND_INVALID_DEVICE_REQUEST = HRESULT(0xC0000010),
    ND_NO_MEMORY = HRESULT(0xC0000017),
    ND_INVALID_PARAMETER_MIX = HRESULT(0xC0000030),
    ND_DATA_OVERRUN = HRESULT(0xC000003C),
    ND_SHARING_VIOLATION = HRESULT(0xC0000043),
    ND_INSUFFICIENT_RESOURCES = HRESULT(0xC000009A),
    ND_DEVICE_NOT_READY = HRESULT(0xC00000A3),
    ND_IO_TIMEOUT = HRESULT(0xC00000B5),
    ND_NOT_SUPPORTED = HRESULT(0xC00000BB),
    ND_INTERNAL_ERROR = HRESULT(0xC00000E5),
    ND_INVALID_PARAMETER_1 = HRESULT(0xC00000EF),
    ND_INVALID_PARAMETER_2 = HRESULT(0xC00000F0),
    ND_INVALID_PARAMETER_3 = HRESULT(0xC00000F1),
    ND_INVALID_PARAMETER_4 = HRESULT(0xC00000F2),
    ND_INVALID_PARAMETER_5 = HRESULT(0xC00000F3),
    ND_INVALID_PARAMETER_6 = HRESULT(0xC00000F4),
    ND_INVALID_PARAMETER_7 = HRESULT(0xC00000F5),
    ND_INVALID_PARAMETER_8 = HRESULT(0xC00000F6),
    ND_INVALID_PARAMETER_9 = HRESULT(0xC00000F7),
    ND_INVALID_PARAMETER_10 = HRESULT(0xC00000F8),
    ND_CANCELED = HRESULT(0xC0000120),
    ND_REMOTE_ERROR = HRESULT(0xC000013D),
    ND_INVALID_ADDRESS = HRESULT(0xC0000141),
    ND_INVALID_DEVICE_STATE = HRESULT(0xC0000184),
    ND_INVALID_BUFFER_SIZE = HRESULT(0xC0000206),
    ND_TOO_MANY_ADDRESSES = HRESULT(0xC0000209),
    ND_ADDRESS_ALREADY_EXISTS = HRESULT(0xC000020A),
    ND_CONNECTION_REFUSED = HRESULT(0xC0000236),
    ND_CONNECTION_INVALID = HRESULT(0xC000023A),
    ND_CONNECTION_ACTIVE = HRESULT(0xC000023B),
    ND_NETWORK_UNREACHABLE = HRESULT(0xC000023C),
    ND_HOST_UNREACHABLE = HRESULT(0xC000023D),
    ND_CONNECTION_ABORTED = HRESULT(0xC0000241),
    ND_DEVICE_REMOVED = HRESULT(0xC00002B6);

constexpr ULONG
    ND_VERSION_1 = 1, ND_VERSION_2 = 0x20000,

    ND_ADAPTER_FLAG_IN_ORDER_DMA_SUPPORTED = 0x1,
    ND_ADAPTER_FLAG_CQ_INTERRUPT_MODERATION_SUPPORTED = 0x4,
    ND_ADAPTER_FLAG_MULTI_ENGINE_SUPPORTED = 0x8,
    ND_ADAPTER_FLAG_CQ_RESIZE_SUPPORTED = 0x100,
    ND_ADAPTER_FLAG_LOOPBACK_CONNECTIONS_SUPPORTED = 0x10000,

    ND_CQ_NOTIFY_ERRORS = 0, ND_CQ_NOTIFY_ANY = 1, ND_CQ_NOTIFY_SOLICITED = 2,

    ND_MR_FLAG_ALLOW_LOCAL_WRITE = 0x1,
    ND_MR_FLAG_ALLOW_REMOTE_READ = 0x2,
    ND_MR_FLAG_ALLOW_REMOTE_WRITE = 0x4 | ND_MR_FLAG_ALLOW_LOCAL_WRITE,
    ND_MR_FLAG_RDMA_READ_SINK = 0x8,
    ND_MR_FLAG_DO_NOT_SECURE_VM = 0x80000000,

    ND_OP_FLAG_SILENT_SUCCESS = 0x1,
    ND_OP_FLAG_READ_FENCE = 0x2,
    ND_OP_FLAG_SEND_AND_SOLICIT_EVENT = 0x4,
    ND_OP_FLAG_ALLOW_READ = 0x8,
    ND_OP_FLAG_ALLOW_WRITE = 0x10,
    ND_OP_FLAG_INLINE = 0x20;

constexpr IID
    IID_IND2Provider{0x49EAE6C1, 0x76C4, 0x46D0, {0x80, 0x03, 0x5C, 0x2E, 0xAA, 0x2C, 0x9A, 0x8E}},
    IID_IND2Adapter{0xD89C798C, 0x4823, 0x4D69, {0x84, 0x6C, 0xDF, 0xDC, 0xCF, 0xF9, 0xE5, 0xF3}},
    IID_IND2Overlapped{0xABF72719, 0xB016, 0x4A40, {0xA6, 0xF7, 0x62, 0x27, 0x91, 0xA7, 0x04, 0x4C}},
    IID_IND2CompletionQueue{0x20CC445E, 0x64A0, 0x4CBB, {0xAA, 0x75, 0xF6, 0xA7, 0x25, 0x1F, 0xDA, 0x9E}},
    IID_IND2MemoryRegion{0x55DFEA2F, 0xBC56, 0x4982, {0x8A, 0x45, 0x03, 0x01, 0xBE, 0x46, 0xC4, 0x13}},
    IID_IND2MemoryWindow{0x070FE1F5, 0x0AB5, 0x4361, {0x88, 0xDB, 0x97, 0x4B, 0xA7, 0x04, 0xD4, 0xB9}},
    IID_IND2SharedReceiveQueue{0xAABD67DC, 0x459A, 0x4DB1, {0x82, 0x6B, 0x56, 0xCF, 0xCC, 0x27, 0x88, 0x83}},
    IID_IND2QueuePair{0xEEF2F332, 0xB75D, 0x4063, {0xBC, 0xE3, 0x3A, 0x0B, 0xAD, 0x2D, 0x02, 0xCE}},
    IID_IND2Connector{0x7DD615C4, 0x6B4C, 0x4866, {0x95, 0x0C, 0xF3, 0xB1, 0xD2, 0x5A, 0x53, 0x02}},
    IID_IND2Listener{0x65D23D83, 0x3A57, 0x4E02, {0x86, 0xA4, 0x35, 0x01, 0x65, 0xC2, 0xD1, 0x30}};

struct ND2_ADAPTER_INFO {
    ULONG InfoVersion;
    UINT16 VendorId, DeviceId;
    UINT64 AdapterId;
    SIZE_T MaxRegistrationSize, MaxWindowSize;
    ULONG MaxInitiatorSge, MaxReceiveSge, MaxReadSge, MaxTransferLength, MaxInlineDataSize;
    ULONG MaxInboundReadLimit, MaxOutboundReadLimit;
    ULONG MaxReceiveQueueDepth, MaxInitiatorQueueDepth, MaxSharedReceiveQueueDepth, MaxCompletionQueueDepth;
    ULONG InlineRequestThreshold, LargeRequestThreshold, MaxCallerData, MaxCalleeData, AdapterFlags;
};

enum ND2_REQUEST_TYPE {
    Nd2RequestTypeReceive, Nd2RequestTypeSend, Nd2RequestTypeBind,
    Nd2RequestTypeInvalidate, Nd2RequestTypeRead, Nd2RequestTypeWrite,
};

struct ND2_RESULT {
    HRESULT Status;
    ULONG BytesTransferred;
    void *QueuePairContext, *RequestContext;
    ND2_REQUEST_TYPE RequestType;
};

struct ND2_SGE {
    void *Buffer;
    ULONG BufferLength;
    UINT32 MemoryRegionToken;
};

struct IND2Overlapped : IUnknown {
    STDMETHOD(CancelOverlappedRequests)() = 0;
    STDMETHOD(GetOverlappedResult)(OVERLAPPED *, BOOL wait) = 0;
};

struct IND2CompletionQueue : IND2Overlapped {
    STDMETHOD(GetNotifyAffinity)(USHORT *group, KAFFINITY *) = 0;
    STDMETHOD(Resize)(ULONG depth) = 0;
    STDMETHOD(Notify)(ULONG type, OVERLAPPED *) = 0;
    STDMETHOD_(ULONG, GetResults)(ND2_RESULT *, ULONG most) = 0;
};

struct IND2MemoryRegion : IND2Overlapped {
    STDMETHOD(Register)(const void *, SIZE_T length, ULONG flags, OVERLAPPED *) = 0;
    STDMETHOD(Deregister)(OVERLAPPED *) = 0;
    STDMETHOD_(UINT32, GetLocalToken)() = 0;
    STDMETHOD_(UINT32, GetRemoteToken)() = 0;
};

struct IND2MemoryWindow : IUnknown {
    STDMETHOD_(UINT32, GetRemoteToken)() = 0;
};

struct IND2SharedReceiveQueue : IND2Overlapped {
    STDMETHOD(GetNotifyAffinity)(USHORT *group, KAFFINITY *) = 0;
    STDMETHOD(Modify)(ULONG depth, ULONG threshold) = 0;
    STDMETHOD(Notify)(OVERLAPPED *) = 0;
    STDMETHOD(Receive)(void *context, const ND2_SGE *, ULONG count) = 0;
};

struct IND2QueuePair : IUnknown {
    STDMETHOD(Flush)() = 0;
    STDMETHOD(Send)(void *context, const ND2_SGE *, ULONG count, ULONG flags) = 0;
    STDMETHOD(Receive)(void *context, const ND2_SGE *, ULONG count) = 0;
    STDMETHOD(Bind)(void *context, IUnknown *region, IUnknown *window, const void *, SIZE_T length, ULONG flags) = 0;
    STDMETHOD(Invalidate)(void *context, IUnknown *window, ULONG flags) = 0;
    STDMETHOD(Read)(void *context, const ND2_SGE *, ULONG count, UINT64 address, UINT32 token, ULONG flags) = 0;
    STDMETHOD(Write)(void *context, const ND2_SGE *, ULONG count, UINT64 address, UINT32 token, ULONG flags) = 0;
};

struct IND2Connector : IND2Overlapped {
    STDMETHOD(Bind)(const sockaddr *, ULONG size) = 0;
    STDMETHOD(Connect)(IUnknown *queue_pair, const sockaddr *peer, ULONG peer_size, ULONG inbound_reads,
                       ULONG outbound_reads, const void *data, ULONG data_size, OVERLAPPED *) = 0;
    STDMETHOD(CompleteConnect)(OVERLAPPED *) = 0;
    STDMETHOD(Accept)(IUnknown *queue_pair, ULONG inbound_reads, ULONG outbound_reads, const void *data,
                      ULONG data_size, OVERLAPPED *) = 0;
    STDMETHOD(Reject)(const void *data, ULONG size) = 0;
    STDMETHOD(GetReadLimits)(ULONG *inbound, ULONG *outbound) = 0;
    STDMETHOD(GetPrivateData)(void *, ULONG *size) = 0;
    STDMETHOD(GetLocalAddress)(sockaddr *, ULONG *size) = 0;
    STDMETHOD(GetPeerAddress)(sockaddr *, ULONG *size) = 0;
    STDMETHOD(NotifyDisconnect)(OVERLAPPED *) = 0;
    STDMETHOD(Disconnect)(OVERLAPPED *) = 0;
};

struct IND2Listener : IND2Overlapped {
    STDMETHOD(Bind)(const sockaddr *, ULONG size) = 0;
    STDMETHOD(Listen)(ULONG backlog) = 0;
    STDMETHOD(GetLocalAddress)(sockaddr *, ULONG *size) = 0;
    STDMETHOD(GetConnectionRequest)(IUnknown *connector, OVERLAPPED *) = 0;
};

struct IND2Adapter : IUnknown {
    STDMETHOD(CreateOverlappedFile)(HANDLE *) = 0;
    STDMETHOD(Query)(ND2_ADAPTER_INFO *, ULONG *size) = 0;
    STDMETHOD(QueryAddressList)(SOCKET_ADDRESS_LIST *, ULONG *size) = 0;
    STDMETHOD(CreateCompletionQueue)(REFIID, HANDLE file, ULONG depth, USHORT group, KAFFINITY, void **made) = 0;
    STDMETHOD(CreateMemoryRegion)(REFIID, HANDLE file, void **made) = 0;
    STDMETHOD(CreateMemoryWindow)(REFIID, void **made) = 0;
    STDMETHOD(CreateSharedReceiveQueue)(REFIID, HANDLE file, ULONG depth, ULONG segments, ULONG threshold,
                                        USHORT group, KAFFINITY, void **made) = 0;
    STDMETHOD(CreateQueuePair)(REFIID, IUnknown *receive_cq, IUnknown *initiator_cq, void *context,
                               ULONG receive_depth, ULONG initiator_depth, ULONG receive_segments,
                               ULONG initiator_segments, ULONG inline_bytes, void **made) = 0;
    STDMETHOD(CreateQueuePairWithSrq)(REFIID, IUnknown *receive_cq, IUnknown *initiator_cq, IUnknown *srq,
                                      void *context, ULONG initiator_depth, ULONG initiator_segments,
                                      ULONG inline_bytes, void **made) = 0;
    STDMETHOD(CreateConnector)(REFIID, HANDLE file, void **made) = 0;
    STDMETHOD(CreateListener)(REFIID, HANDLE file, void **made) = 0;
};

struct IND2Provider : IUnknown {
    STDMETHOD(QueryAddressList)(SOCKET_ADDRESS_LIST *, ULONG *size) = 0;
    STDMETHOD(ResolveAddress)(const sockaddr *, ULONG size, UINT64 *adapter_id) = 0;
    STDMETHOD(OpenAdapter)(REFIID, UINT64 adapter_id, void **made) = 0;
};

/* The rest is no part of NetworkDirect. It finds a provider in the way that every program has to. */
namespace winverbs {

inline bool is_networkdirect(const WSAPROTOCOL_INFOW &entry)
{
    const DWORD service = XP1_GUARANTEED_DELIVERY | XP1_GUARANTEED_ORDER | XP1_MESSAGE_ORIENTED | XP1_CONNECT_DATA;
    const DWORD provider = PFL_HIDDEN | 0x10; /* PFL_NETWORKDIRECT_PROVIDER */
    return (entry.dwServiceFlags1 & service) == service && (entry.dwProviderFlags & provider) == provider &&
           entry.iVersion == int(ND_VERSION_2) && entry.iSocketType == -1 && entry.iProtocol == 0 &&
           entry.iProtocolMaxOffset == 0 && (entry.iAddressFamily == AF_INET || entry.iAddressFamily == AF_INET6);
}

/* Null if it cannot be loaded. */
inline IND2Provider *load_provider(GUID id)
{
    WCHAR listed[MAX_PATH], path[MAX_PATH];
    int length = MAX_PATH, error;
    if (WSCGetProviderPath(&id, listed, &length, &error) || ExpandEnvironmentStringsW(listed, path, MAX_PATH) > MAX_PATH)
        return nullptr;
    HMODULE library = LoadLibraryW(path);
    auto get = library ? (void (*)())GetProcAddress(library, "DllGetClassObject") : nullptr;
    void *provider = nullptr;
    if (get)
        ((HRESULT(WINAPI *)(REFCLSID, REFIID, void **))get)(id, IID_IND2Provider, &provider);
    return (IND2Provider *)provider;
}

/* The first provider in the Winsock catalog that has the local address, or null. Call WSAStartup first. */
inline IND2Provider *find_provider(const sockaddr *local, ULONG size, UINT64 *adapter_id)
{
    DWORD bytes = 0;
    int error;
    WSCEnumProtocols(nullptr, nullptr, &bytes, &error);
    std::vector<WSAPROTOCOL_INFOW> catalog(bytes / sizeof(WSAPROTOCOL_INFOW));
    int count = WSCEnumProtocols(nullptr, catalog.data(), &bytes, &error);
    for (int index = 0; index < count; index++) {
        IND2Provider *provider = is_networkdirect(catalog[index]) ? load_provider(catalog[index].ProviderId) : nullptr;
        if (provider && provider->ResolveAddress(local, size, adapter_id) == ND_SUCCESS)
            return provider;
        if (provider)
            provider->Release();
    }
    return nullptr;
}

inline HRESULT open_adapter(const sockaddr *local, ULONG size, IND2Adapter **adapter)
{
    UINT64 id;
    IND2Provider *provider = find_provider(local, size, &id);
    if (!provider)
        return ND_INVALID_ADDRESS;
    HRESULT status = provider->OpenAdapter(IID_IND2Adapter, id, (void **)adapter);
    provider->Release();
    return status;
}

} // namespace winverbs

#endif
