"""The dashboard and the tray icon.

Neither is part of the server. They change its files, and ask and tell it through the admin API, as
the commands do. So they work before a server is set up, and on a machine that is only a client.

machine   this machine: its settings, its server, what is installed
state     what is true of it at one moment, which every tab is drawn from
address   the choices of address, and changing it
copies    the server's copies, and measuring them
jobs      slow work, done beside the requests
web       the dashboard's listener, and who may use it
views     what its pages and dialogs show
actions   what its buttons do
tray      the icon and its menu (needs Qt)
"""
