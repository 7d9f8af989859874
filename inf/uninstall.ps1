#Requires -RunAsAdministrator
<#
.SYNOPSIS
Removes the device, the driver, the firewall rule and the trust in the test certificate.
.PARAMETER NetworkDirect
Also removes the NetworkDirect provider. If it stays, its programs use the embedded host.
#>
[CmdletBinding()]
param([switch] $NetworkDirect)
. "$PSScriptRoot/common.ps1"

if ($NetworkDirect) { Invoke-Program (Find-WinVerbsCommand) 'networkdirect', 'uninstall' }

# pnputil's code for a success that needs a restart.
$restart = 3010
$changes = @(Get-Adapter | ForEach-Object { , @('/remove-device', $_.InstanceId) })
$changes += @(Get-WindowsDriver -Online | Where-Object OriginalFileName -Like '*\winverbs.inf' |
        ForEach-Object { , @('/delete-driver', $_.Driver, '/uninstall') })
$mustRestart = $false
foreach ($change in $changes) {
    Invoke-Program pnputil $change -Success 0, $restart
    $mustRestart = $mustRestart -or $LASTEXITCODE -eq $restart
}

Remove-NetFirewallRule -Name $WinVerbs.FirewallRule -ErrorAction Ignore
Get-ChildItem $WinVerbs.TrustStores | Where-Object Subject -EQ $WinVerbs.Certificate | Remove-Item
Write-Output $(if ($mustRestart) { 'Removed. Restart Windows to unload the driver.' } else { 'Removed.' })
