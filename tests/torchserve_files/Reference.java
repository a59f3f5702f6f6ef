import com.google.gson.*;
import java.io.*;
import java.util.*;

/** Answers each line, a mode and some bytes in base64, with what Java makes of them. */
public class Reference {
    public static void main(String[] arguments) throws IOException {
        Gson gson = new GsonBuilder().serializeNulls().create();
        BufferedReader input = new BufferedReader(new InputStreamReader(System.in));
        for (String line; (line = input.readLine()) != null; ) {
            byte[] bytes = Base64.getDecoder().decode(line.substring(1));
            String answer;
            try {
                if (line.charAt(0) == 'p') {
                    Properties properties = new Properties();
                    properties.load(new ByteArrayInputStream(bytes));
                    answer = gson.toJson(properties);
                } else {
                    answer = gson.toJson(gson.fromJson(new String(bytes, "UTF-8"), JsonElement.class));
                }
            } catch (IllegalArgumentException | JsonParseException refusal) {
                answer = "\"refused\"";
            }
            StringBuilder ascii = new StringBuilder();
            answer.chars().forEach(c -> ascii.append(c < 127 ? (char) c : String.format("\\u%04x", c)));
            System.out.println(ascii);
        }
    }
}
