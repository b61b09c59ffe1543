<?xml version="1.0" encoding="UTF-8"?>
<Envelope xmlns="http://schemas.xmlsoap.org/soap/envelope/" xmlns:xsi="http://www.w3.org/2001/XMLSchema-instance">
  <Body>
    <CreateFilter xmlns="urn:vim25">
      <spec>
        <propSet><type>ManagedEntity</type><pathSet>name</pathSet><pathSet>parent</pathSet></propSet>
        <propSet><type>VirtualMachine</type>@PROPERTIES@</propSet>
        @OBJECTS@
      </spec>
    </CreateFilter>
  </Body>
</Envelope>
