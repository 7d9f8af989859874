#Requires -RunAsAdministrator
<#
.SYNOPSIS
Installs or updates the driver, creates its device, and opens UDP port 4791 in the firewall.
.DESCRIPTION
If the package is test-signed, this machine will trust its certificate until uninstall.ps1 runs.
.PARAMETER RemoteAddress
Who may send to the port, on domain and private networks. RoCE has no authentication.
.PARAMETER NetworkDirect
Also adds the NetworkDirect provider to the Winsock catalog, with 'winverbs networkdirect install'.
#>
[CmdletBinding()]
param([string] $Package, [string[]] $RemoteAddress = 'LocalSubnet', [switch] $NetworkDirect)
. "$PSScriptRoot/common.ps1"

$command = if ($NetworkDirect) { Find-WinVerbsCommand }
$Package = Resolve-Package $Package
if (-not (Test-Path -LiteralPath (Join-Path $Package 'winverbs.cat'))) {
    throw "The package in '$Package' is not signed. Run sign.ps1."
}
if ([int](Get-CimInstance Win32_OperatingSystem).BuildNumber -lt 20348) {
    throw 'The driver needs Windows 11 or Windows Server 2022. The embedded host needs no driver.'
}

$certificate = Join-Path $Package 'winverbs.cer'
if (Test-Path -LiteralPath $certificate) {
    $options = Get-ItemPropertyValue 'HKLM:\SYSTEM\CurrentControlSet\Control' SystemStartOptions
    if ($options -notmatch 'TESTSIGNING') {
        throw "Test signing is off. Turn Secure Boot off, run 'bcdedit /set testsigning on', and restart."
    }
    foreach ($store in $WinVerbs.TrustStores) {
        $null = Import-Certificate -FilePath $certificate -CertStoreLocation $store
    }
}

$start = Get-Date
Add-Type -LiteralPath "$PSScriptRoot/RootDevice.cs"
if (-not (Get-Adapter)) { [WinVerbsSetup.RootDevice]::Create($WinVerbs.HardwareId) }
$mustRestart = [WinVerbsSetup.RootDevice]::Install($WinVerbs.HardwareId, (Join-Path $Package 'winverbs.inf'))

Remove-NetFirewallRule -Name $WinVerbs.FirewallRule -ErrorAction Ignore
$null = New-NetFirewallRule -Name $WinVerbs.FirewallRule -DisplayName 'WinVerbs (RoCEv2)' `
    -Direction Inbound -Action Allow -Protocol UDP -LocalPort 4791 `
    -RemoteAddress $RemoteAddress -Profile Domain, Private
if ($NetworkDirect) { Invoke-Program $command 'networkdirect', 'install' }

$adapter = Get-Adapter | Select-Object -First 1
if ($mustRestart) {
    Write-Output 'Installed. Restart Windows to load the driver.'
} elseif ($adapter.Status -eq 'OK') {
    Write-Output "Installed and started as $($adapter.InstanceId)."
} else {
    throw (Get-StartReport $adapter $start)
}
